"""The two halves of the layer as autograd nodes.

Only the input, the pre-activation and the routing are saved. The gate's backward belongs to the down half, so the
pre-activation is freed before the up half allocates its weight gradient.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._ops import ops
from .gates import NO_GATE, GateArguments, backward_arguments

Routing = tuple[Tensor, Tensor, Tensor]  # offsets, row_slot, slot_row: see moe.h
_NARROWEST = 8  # the least width that the kernels take


class Up(torch.autograd.Function):
    """Returns the pre-activation, which carries the gradient, and the activation, or None if there is no gate."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, gate: GateArguments, *routing: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        ctx.save_for_backward(hidden, weight, *routing)
        ctx.transposed = weight.stride(2) != 1  # Dynamo can't read strides in a backward
        act, pre = ops.up(hidden, weight, bias, *routing, *gate, gate != NO_GATE)
        if gate == NO_GATE:
            return act, None
        ctx.mark_non_differentiable(act)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return pre, act

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_pre: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, *routing = ctx.saved_tensors
        grad_hidden = grad_weight = grad_bias = None
        if grad_pre is not None:
            if ctx.needs_input_grad[0]:
                grad_hidden = ops.down(grad_pre, weight.mT, None, None, *routing)
            if ctx.needs_input_grad[1]:
                grad_weight = _weight_grad(grad_pre, hidden, routing, ctx.transposed, token_side_is_out=False)
            if ctx.needs_input_grad[2]:
                ones = hidden.new_ones(hidden.shape[0], _NARROWEST)
                grad_bias = ops.weight_grad(grad_pre, ones, *routing, True)[:, 0]
        return grad_hidden, grad_weight, grad_bias, None, None, None, None


class Down(torch.autograd.Function):
    """Projects and combines `act`, which is `gate(pre)`, or None if there is no gate. The gradient goes to `pre`."""

    @staticmethod
    def forward(
        ctx: Any,
        pre: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scores: Tensor,
        act: Tensor | None,
        gate: GateArguments,
        *routing: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(pre, weight, bias, scores, *routing)
        ctx.gate, ctx.transposed = backward_arguments(gate), weight.stride(2) != 1
        out: Tensor = ops.down(pre if act is None else act, weight, bias, scores, *routing)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        pre, weight, bias, scores, *routing = ctx.saved_tensors
        grad_out = grad_out.contiguous()
        grad_pre, scaled_act, grad_scores = ops.down_backward(grad_out, weight.mT, pre, scores, *routing, *ctx.gate)
        grad_weight = grad_bias = None
        if ctx.needs_input_grad[1]:
            grad_weight = _weight_grad(scaled_act, grad_out, routing, ctx.transposed, token_side_is_out=True)
        if ctx.needs_input_grad[2]:
            grad_bias = _down_bias_grad(grad_out, scores, routing)
        if ctx.needs_input_grad[3] and bias is not None:
            grad_scores = grad_scores + _bias_share_of_scores(grad_out, bias, routing)
        return grad_pre, grad_weight, grad_bias, grad_scores.to(scores.dtype), None, None, None, None, None


def _weight_grad(
    by_row: Tensor, by_token: Tensor, routing: list[Tensor], transposed: bool, *, token_side_is_out: bool
) -> Tensor:
    """The gradient in the weight's own memory layout, so that autograd need not copy it."""
    grad: Tensor = ops.weight_grad(by_row, by_token, *routing, token_side_is_out != transposed)
    return grad.mT if transposed else grad


def _down_bias_grad(grad_out: Tensor, scores: Tensor, routing: list[Tensor]) -> Tensor:
    """A bias is a weight whose input is 1, so its scaled input is the score."""
    row_slot = routing[1]
    row_scores = torch.where(row_slot >= 0, scores.flatten()[row_slot], 0).to(grad_out.dtype)
    grad: Tensor = ops.weight_grad(row_scores[:, None].expand(-1, _NARROWEST), grad_out, *routing, False)
    return grad[:, 0]


def _bias_share_of_scores(grad_out: Tensor, bias: Tensor, routing: list[Tensor]) -> Tensor:
    offsets, _, slot_row = routing
    expert = torch.bucketize(slot_row, offsets, right=True).clamp(min=1) - 1
    return torch.where(slot_row >= 0, (grad_out @ bias.mT).gather(1, expert), 0)
