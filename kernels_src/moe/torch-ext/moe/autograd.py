"""The layer as one autograd node, and its two halves as nodes for a gate that runs between them in PyTorch.

Only the arguments, the pre-activation, the low rows and the routing are saved.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import native, reference
from ._runtime import differentiable, release_saved, without_gradients
from ._runtime.gates import NO_GATE, GateArguments, backward_arguments, gate_options
from .weight import Weight

Routing = Sequence[Tensor]  # offsets, row_slot, slot_row: see moe.h
Grads = tuple[Tensor | None, ...]
_NARROWEST = 8  # the least width that the kernels take
_experts, _experts_with_pre = without_gradients(native.experts), without_gradients(native.experts_with_pre)


class _Projection(NamedTuple):
    """What a backward pass knows of one projection."""

    weight: Tensor
    bias: Tensor | None
    a: Any
    b: Any
    low: Any  # scale * a @ input, for each row
    scale: float
    is_transposed: bool
    has_experts_last: bool  # whether b lies in memory as [out, rank, experts], as PEFT keeps it

    def descriptor(self) -> Weight:
        return Weight(self.weight, self.a, self.b, self.scale)

    def transposed_factors(self) -> tuple[Tensor | None, Tensor | None, float]:
        return (None, None, self.scale) if self.a is None else (self.b.mT, self.a.mT, self.scale)


def _layout(weight: Tensor, b: Tensor | None, scale: float) -> tuple[float, bool, bool]:
    """For a forward pass to ask: Dynamo can't read strides in a backward pass."""
    return scale, weight.stride(2) != 1, b is not None and b.stride(0) == 1


class _Experts(torch.autograd.Function):
    """Takes the tensors of the native op, and then a tuple of its numbers."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        hidden, up, down, _, scores, up_bias, down_bias, up_a, up_b, down_a, down_b, numbers = arguments
        out, *kept = _experts_with_pre(arguments[:-1] + numbers)
        ctx.save_for_backward(hidden, up, down, None, scores, up_bias, down_bias, up_a, up_b, down_a, down_b, *kept)
        ctx.options = numbers[2:], _layout(up, up_b, numbers[0]), _layout(down, down_b, numbers[1])
        result: Tensor = out
        return result

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Grads:
        hidden, scores, up, down, pre, routing = _unpack(ctx, ctx.saved_tensors)
        wanted = ctx.needs_input_grad
        release_saved(ctx)
        grad_pre, grad_down, grad_down_bias, grad_down_a, grad_down_b, grad_scores = _down_grads(
            grad_out, pre, down, scores, routing, ctx.options[0], (wanted[2], wanted[6], *wanted[9:11], wanted[4])
        )
        del pre  # before the larger weight gradient is allocated
        grad_hidden, grad_up, grad_up_bias, *up_factors = _up_grads(
            grad_pre, hidden, up, routing, (*wanted[:2], wanted[5], *wanted[7:9])
        )
        factors = *up_factors, grad_down_a, grad_down_b
        return grad_hidden, grad_up, grad_down, None, grad_scores, grad_up_bias, grad_down_bias, *factors, None

    @staticmethod
    def replay(ctx: Any, *saved: Any) -> Tensor:
        hidden, scores, up, down, _, (offsets, _, slot_row) = _unpack(ctx, saved)
        options: dict[str, Any] = gate_options(ctx.options[0]) | {"up_bias": up.bias, "down_bias": down.bias}
        ids = _expert_of(slot_row, offsets)
        return reference.moe_experts(hidden, up.descriptor(), down.descriptor(), ids, scores, **options)


def _unpack(ctx: Any, saved: Sequence[Any]) -> tuple[Tensor, Tensor, _Projection, _Projection, Tensor, Routing]:
    hidden, up, down, _, scores, up_bias, down_bias, up_a, up_b, down_a, down_b, pre, up_low, down_low, *routing = saved
    first = _Projection(up, up_bias, up_a, up_b, up_low, *ctx.options[1])
    return hidden, scores, first, _Projection(down, down_bias, down_a, down_b, down_low, *ctx.options[2]), pre, routing


class _Up(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        hidden, weight, bias, a, b, scale, *routing = arguments
        pre, low = native.up(*arguments)
        ctx.save_for_backward(hidden, weight, bias, a, b, low, *routing)
        ctx.layout = _layout(weight, b, scale)
        return pre

    @staticmethod
    def backward(ctx: Any, grad_pre: Tensor) -> Grads:
        hidden, *saved = ctx.saved_tensors
        grads = _up_grads(grad_pre, hidden, _Projection(*saved[:5], *ctx.layout), saved[5:], ctx.needs_input_grad[:5])
        return *grads, None, None, None, None

    @staticmethod
    def replay(ctx: Any, hidden: Tensor, *saved: Any) -> Tensor:
        up, (offsets, row_slot, slot_row) = _Projection(*saved[:5], *ctx.layout), saved[5:]
        ids = torch.where(row_slot >= 0, _expert_of(slot_row, offsets).flatten()[row_slot], -1)
        return reference.project(hidden[row_slot // slot_row.shape[1]], ids, up.descriptor(), up.bias)


class _Down(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        act, weight, bias, a, b, scale, scores, *routing = arguments
        out, low = native.down(*arguments)
        ctx.save_for_backward(act, weight, bias, a, b, low, scores, *routing)
        ctx.layout = _layout(weight, b, scale)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Grads:
        (act, *saved), wanted = ctx.saved_tensors, (*ctx.needs_input_grad[1:5], ctx.needs_input_grad[6])
        down = _Projection(*saved[:5], *ctx.layout)
        *grads, grad_scores = _down_grads(grad_out, act, down, saved[5], saved[6:], NO_GATE, wanted)
        return *grads, None, grad_scores, None, None, None

    @staticmethod
    def replay(ctx: Any, act: Tensor, *saved: Any) -> Tensor:
        down, (scores, offsets, _, slot_row) = _Projection(*saved[:5], *ctx.layout), saved[5:]
        ids = _expert_of(slot_row, offsets).flatten()
        slots = reference.project(act[slot_row.flatten()], ids, down.descriptor(), down.bias)
        return reference.combine(slots, torch.where(slot_row >= 0, scores, 0))


experts = differentiable("moe_experts", _Experts, lambda *given: _experts(given[:-1] + given[-1]))
up = differentiable("moe_experts", _Up, lambda *given: native.up(*given)[0])
down = differentiable("moe_experts", _Down, lambda *given: native.down(*given)[0])


def _expert_of(slot_row: Tensor, offsets: Tensor) -> Tensor:
    """Each slot's expert, or -1 if it is skipped."""
    return torch.bucketize(slot_row, offsets, right=True) - 1


def _up_grads(grad_pre: Tensor, hidden: Tensor, up: _Projection, routing: Routing, wanted: Sequence[bool]) -> Grads:
    """Those of the input, the weight, the bias and the two factors."""
    for_hidden, for_weight, for_bias, for_a, for_b = wanted
    grad_hidden = grad_weight = grad_bias = grad_a = grad_b = None
    if for_b:
        grad_b = native.factor_grad(up.b.mT, up.low, None, grad_pre, *routing, False, up.has_experts_last).mT
    if for_hidden or for_a:
        grad_hidden, grad_low = native.down(grad_pre, up.weight.mT, None, *up.transposed_factors(), None, *routing)
        if for_a:
            grad_a = native.factor_grad(up.a, grad_low, None, hidden, *routing, True, False)
    if for_weight:
        grad_weight = _weight_grad(grad_pre, hidden, routing, up.is_transposed, token_side_is_out=False)
    if for_bias:
        grad_bias = native.weight_grad(grad_pre, hidden.new_ones(hidden.shape[0], _NARROWEST), *routing, True)[:, 0]
    return grad_hidden if for_hidden else None, grad_weight, grad_bias, grad_a, grad_b


def _down_grads(
    grad_out: Tensor,
    pre: Tensor,
    down: _Projection,
    scores: Tensor,
    routing: Routing,
    gate: GateArguments,
    wanted: Sequence[bool],
) -> tuple[Any, ...]:
    """Those of the pre-activation, the weight, the bias, the two factors and the scores, which autograd casts."""
    for_weight, for_bias, for_a, for_b, for_scores = wanted
    grad_out = grad_out.contiguous()
    grad_weight = grad_bias = grad_a = grad_b = None
    if for_b:
        grad_b = native.factor_grad(down.b.mT, down.low, scores, grad_out, *routing, True, down.has_experts_last).mT
    grad_pre, scaled_act, grad_scores, grad_low = native.down_backward(
        grad_out, down.weight.mT, *down.transposed_factors(), pre, scores, *routing, *backward_arguments(gate)
    )
    if for_a:
        grad_a = native.factor_grad(down.a, grad_low, None, scaled_act, *routing, False, False)
    if for_weight:
        grad_weight = _weight_grad(scaled_act, grad_out, routing, down.is_transposed, token_side_is_out=True)
    if for_bias:
        grad_bias = _down_bias_grad(grad_out, scores, routing)
    if for_scores and down.bias is not None:
        ids = _expert_of(routing[2], routing[0])
        grad_scores = grad_scores + torch.where(ids >= 0, (grad_out @ down.bias.mT).gather(1, ids.clamp(min=0)), 0)
    return grad_pre, grad_weight, grad_bias, grad_a, grad_b, grad_scores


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
