"""The layer as one autograd node, and its two halves as nodes for a gate that runs between them in PyTorch.

Only the arguments, the pre-activation and the routing are saved.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import native, reference
from ._runtime import differentiable, release_saved
from ._runtime.gates import NO_GATE, GateArguments, backward_arguments, gate_options

Routing = Sequence[Tensor]  # offsets, row_slot, slot_row: see moe.h
Grads = tuple[Tensor | None, ...]
_NARROWEST = 8  # the least width that the kernels take


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        up_proj: Tensor,
        down_proj: Tensor,
        ids: Tensor,
        scores: Tensor,
        up_bias: Tensor | None,
        down_bias: Tensor | None,
        *gate: Any,
    ) -> Tensor:
        out, pre, *routing = native.experts_with_pre(hidden, up_proj, down_proj, ids, scores, up_bias, down_bias, *gate)
        ctx.save_for_backward(hidden, up_proj, down_proj, None, scores, up_bias, down_bias, pre, *routing)
        ctx.options = gate, _is_transposed(up_proj), _is_transposed(down_proj)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Grads:
        hidden, up_proj, down_proj, _, scores, _, down_bias, pre, *routing = ctx.saved_tensors
        for_hidden, for_up, for_down, _, for_scores, for_up_bias, for_down_bias = ctx.needs_input_grad[:7]
        gate, up_transposed, down_transposed = ctx.options
        release_saved(ctx)
        grad_pre, grad_down, grad_down_bias, grad_scores = _down_grads(
            grad_out,
            pre,
            down_proj,
            down_bias,
            scores,
            routing,
            gate,
            down_transposed,
            for_down,
            for_down_bias,
            for_scores,
        )
        del pre  # before the larger weight gradient is allocated
        grad_hidden, grad_up, grad_up_bias = _up_grads(
            grad_pre, hidden, up_proj, routing, up_transposed, for_hidden, for_up, for_up_bias
        )
        return grad_hidden, grad_up, grad_down, None, grad_scores, grad_up_bias, grad_down_bias, *(None,) * len(gate)

    @staticmethod
    def replay(ctx: Any, *saved: Any) -> Tensor:
        hidden, up_proj, down_proj, _, scores, up_bias, down_bias, _, offsets, _, slot_row = saved
        options = gate_options(ctx.options[0]) | {"up_bias": up_bias, "down_bias": down_bias}
        return reference.moe_experts(hidden, up_proj, down_proj, _expert_of(slot_row, offsets), scores, **options)


class _Up(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, *routing: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, *routing)
        ctx.transposed = _is_transposed(weight)
        return native.up(hidden, weight, bias, *routing)

    @staticmethod
    def backward(ctx: Any, grad_pre: Tensor) -> Grads:
        hidden, weight, _, *routing = ctx.saved_tensors
        return (
            *_up_grads(grad_pre, hidden, weight, routing, ctx.transposed, *ctx.needs_input_grad[:3]),
            None,
            None,
            None,
        )

    @staticmethod
    def replay(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, *routing: Tensor) -> Tensor:
        offsets, row_slot, slot_row = routing
        ids = torch.where(row_slot >= 0, _expert_of(slot_row, offsets).flatten()[row_slot], -1)
        return reference.project(hidden[row_slot // slot_row.shape[1]], ids, weight, bias)


class _Down(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, act: Tensor, weight: Tensor, bias: Tensor | None, scores: Tensor, *routing: Tensor) -> Tensor:
        ctx.save_for_backward(act, weight, bias, scores, *routing)
        ctx.transposed = _is_transposed(weight)
        return native.down(act, weight, bias, scores, *routing)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Grads:
        act, weight, bias, scores, *routing = ctx.saved_tensors
        needed = ctx.needs_input_grad[1:4]
        grads = _down_grads(grad_out, act, weight, bias, scores, routing, NO_GATE, ctx.transposed, *needed)
        return *grads, None, None, None

    @staticmethod
    def replay(ctx: Any, act: Tensor, weight: Tensor, bias: Tensor | None, scores: Tensor, *routing: Tensor) -> Tensor:
        offsets, _, slot_row = routing
        slots = reference.project(act[slot_row.flatten()], _expert_of(slot_row, offsets).flatten(), weight, bias)
        return reference.combine(slots, torch.where(slot_row >= 0, scores, 0))


experts = differentiable("moe_experts", _Experts, native.experts)
up = differentiable("moe_experts", _Up, native.up)
down = differentiable("moe_experts", _Down, native.down)


def _is_transposed(weight: Tensor) -> bool:
    """For a forward pass to ask: Dynamo can't read strides in a backward pass."""
    return weight.stride(2) != 1


def _expert_of(slot_row: Tensor, offsets: Tensor) -> Tensor:
    """Each slot's expert, or -1 if it is skipped."""
    return torch.bucketize(slot_row, offsets, right=True) - 1


def _up_grads(
    grad_pre: Tensor,
    hidden: Tensor,
    weight: Tensor,
    routing: Routing,
    transposed: bool,
    for_hidden: bool,
    for_weight: bool,
    for_bias: bool,
) -> Grads:
    grad_hidden = grad_weight = grad_bias = None
    if for_hidden:
        grad_hidden = native.down(grad_pre, weight.mT, None, None, *routing)
    if for_weight:
        grad_weight = _weight_grad(grad_pre, hidden, routing, transposed, token_side_is_out=False)
    if for_bias:
        grad_bias = native.weight_grad(grad_pre, hidden.new_ones(hidden.shape[0], _NARROWEST), *routing, True)[:, 0]
    return grad_hidden, grad_weight, grad_bias


def _down_grads(
    grad_out: Tensor,
    pre: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scores: Tensor,
    routing: Routing,
    gate: GateArguments,
    transposed: bool,
    for_weight: bool,
    for_bias: bool,
    for_scores: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor]:
    """Those of the pre-activation, the weight, the bias and the scores. Autograd casts the last from fp32."""
    grad_out = grad_out.contiguous()
    grad_pre, scaled_act, grad_scores = native.down_backward(
        grad_out, weight.mT, pre, scores, *routing, *backward_arguments(gate)
    )
    grad_weight = grad_bias = None
    if for_weight:
        grad_weight = _weight_grad(scaled_act, grad_out, routing, transposed, token_side_is_out=True)
    if for_bias:
        grad_bias = _down_bias_grad(grad_out, scores, routing)
    if for_scores and bias is not None:
        ids = _expert_of(routing[2], routing[0])
        grad_scores = grad_scores + torch.where(ids >= 0, (grad_out @ bias.mT).gather(1, ids.clamp(min=0)), 0)
    return grad_pre, grad_weight, grad_bias, grad_scores


def _weight_grad(
    by_row: Tensor, by_token: Tensor, routing: Routing, transposed: bool, *, token_side_is_out: bool
) -> Tensor:
    """The gradient in the weight's own memory layout, so that autograd need not copy it."""
    grad = native.weight_grad(by_row, by_token, *routing, token_side_is_out != transposed)
    return grad.mT if transposed else grad


def _down_bias_grad(grad_out: Tensor, scores: Tensor, routing: Routing) -> Tensor:
    """A bias is a weight whose input is 1, so its scaled input is the score."""
    row_slot = routing[1]
    row_scores = torch.where(row_slot >= 0, scores.flatten()[row_slot], 0).to(grad_out.dtype)
    return native.weight_grad(row_scores[:, None].expand(-1, _NARROWEST), grad_out, *routing, False)[:, 0]
