"""The layer as one autograd node, and its two halves as nodes for a gate that runs between them in PyTorch.

Only the arguments, the pre-activation, the low rows and the routing are saved.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import native, reference
from ._runtime import differentiable, release_saved, without_gradients
from ._runtime.formats import Packing, from_packing
from ._runtime.gates import NO_GATE, GateArguments, backward_arguments, gate_options
from .weight import Weight

Routing = Sequence[Tensor]  # offsets, row_slot, slot_row: see moe.h
Grads = tuple[Tensor | None, ...]
_NARROWEST = 8  # the least width that the kernels take
_experts, _experts_with_pre = without_gradients(native.experts), without_gradients(native.experts_with_pre)


class _Projection(NamedTuple):
    """What a pass knows of one projection."""

    weight: Tensor  # or its codes, if it has a packing
    bias: Tensor | None
    a: Any
    b: Any
    scales: Any
    global_scale: Tensor | None
    low: Any  # scale * a @ input, for each row
    packing: Packing | None
    scale: float
    is_transposed: bool = False
    has_experts_last: bool = False  # whether b lies in memory as [out, rank, experts], as PEFT keeps it

    def descriptor(self) -> Weight:
        data, packing = self.weight, self.packing
        packed = None if packing is None else from_packing(data, self.scales, self.global_scale, packing)
        return Weight(data if packed is None else packed, self.a, self.b, self.scale)

    def operands(self) -> tuple[Any, ...]:
        return self.weight, self.scales, self.global_scale, self.packing, self.bias, self.a, self.b, self.scale

    def transposed_weight(self) -> tuple[Any, ...]:
        if self.packing is None:
            return self.weight.mT, None, None, None
        return self.weight, self.scales, self.global_scale, (*self.packing[:4], 1)

    def transposed_factors(self) -> tuple[Tensor | None, Tensor | None, float]:
        return (None, None, self.scale) if self.a is None else (self.b.mT, self.a.mT, self.scale)


def _layout(weight: Tensor, b: Tensor | None, packing: Packing | None, scale: float) -> tuple[Any, ...]:
    """For a forward pass to ask: Dynamo can't read strides in a backward pass."""
    return packing, scale, weight.stride(2) != 1, b is not None and b.stride(0) == 1


class _Experts(torch.autograd.Function):
    """Takes the tensors of the native op, and then a tuple of its numbers."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        hidden, up, down, _, scores, *terms, numbers = arguments
        out, *kept = _experts_with_pre(arguments[:-1] + numbers)
        ctx.save_for_backward(hidden, up, down, None, scores, *terms, *kept)
        up_b, down_b = terms[3], terms[5]
        ctx.options = numbers[4:], _layout(up, up_b, *numbers[0:4:2]), _layout(down, down_b, *numbers[1:4:2])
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
        terms = grad_up_bias, grad_down_bias, *up_factors, grad_down_a, grad_down_b
        return grad_hidden, grad_up, grad_down, None, grad_scores, *terms, *[None] * 5

    @staticmethod
    def replay(ctx: Any, *saved: Any) -> Tensor:
        hidden, scores, up, down, _, (offsets, _, slot_row) = _unpack(ctx, saved)
        options: dict[str, Any] = gate_options(ctx.options[0]) | {"up_bias": up.bias, "down_bias": down.bias}
        ids = _expert_of(slot_row, offsets)
        return reference.moe_experts(hidden, up.descriptor(), down.descriptor(), ids, scores, **options)


def _unpack(ctx: Any, saved: Sequence[Any]) -> tuple[Tensor, Tensor, _Projection, _Projection, Tensor, Routing]:
    hidden, up, down, _, scores, up_bias, down_bias, up_a, up_b, down_a, down_b = saved[:11]
    up_scales, up_global, down_scales, down_global, pre, up_low, down_low, *routing = saved[11:]
    first = _Projection(up, up_bias, up_a, up_b, up_scales, up_global, up_low, *ctx.options[1])
    second = _Projection(down, down_bias, down_a, down_b, down_scales, down_global, down_low, *ctx.options[2])
    return hidden, scores, first, second, pre, routing


# A half takes its inputs, the six tensors of a projection, the routing, the packing and the scale.
def _projection(arguments: Sequence[Any]) -> _Projection:
    weight, bias, a, b, scales, global_scale = arguments[:6]
    return _Projection(weight, bias, a, b, scales, global_scale, None, *arguments[9:])


def _project_up(hidden: Tensor, *arguments: Any) -> tuple[Tensor, Any]:
    return native.up(hidden, *_projection(arguments).operands(), *arguments[6:9])


def _project_down(act: Tensor, scores: Tensor, *arguments: Any) -> tuple[Tensor, Any]:
    return native.down(act, *_projection(arguments).operands(), scores, *arguments[6:9])


def _save_half(ctx: Any, inputs: Sequence[Tensor], arguments: Sequence[Any], low: Tensor | None) -> None:
    ctx.save_for_backward(*inputs, *arguments[:6], low, *arguments[6:9])
    ctx.layout = _layout(arguments[0], arguments[3], *arguments[9:])


class _Up(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, *arguments: Any) -> Tensor:
        pre, low = _project_up(hidden, *arguments)
        _save_half(ctx, (hidden,), arguments, low)
        return pre

    @staticmethod
    def backward(ctx: Any, grad_pre: Tensor) -> Grads:
        hidden, *saved = ctx.saved_tensors
        grads = _up_grads(grad_pre, hidden, _Projection(*saved[:7], *ctx.layout), saved[7:], ctx.needs_input_grad[:5])
        return *grads, *[None] * 7

    @staticmethod
    def replay(ctx: Any, hidden: Tensor, *saved: Any) -> Tensor:
        up, (offsets, row_slot, slot_row) = _Projection(*saved[:7], *ctx.layout), saved[7:]
        ids = torch.where(row_slot >= 0, _expert_of(slot_row, offsets).flatten()[row_slot], -1)
        return reference.project(hidden[row_slot // slot_row.shape[1]], ids, up.descriptor(), up.bias)


class _Down(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, act: Tensor, scores: Tensor, *arguments: Any) -> Tensor:
        out, low = _project_down(act, scores, *arguments)
        _save_half(ctx, (act, scores), arguments, low)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Grads:
        (act, scores, *saved), wanted = ctx.saved_tensors, (*ctx.needs_input_grad[2:6], ctx.needs_input_grad[1])
        down = _Projection(*saved[:7], *ctx.layout)
        grad_act, *grads, grad_scores = _down_grads(grad_out, act, down, scores, saved[7:], NO_GATE, wanted)
        return grad_act, grad_scores, *grads, *[None] * 7

    @staticmethod
    def replay(ctx: Any, act: Tensor, scores: Tensor, *saved: Any) -> Tensor:
        down, (offsets, _, slot_row) = _Projection(*saved[:7], *ctx.layout), saved[7:]
        ids = _expert_of(slot_row, offsets).flatten()
        slots = reference.project(act[slot_row.flatten()], ids, down.descriptor(), down.bias)
        return reference.combine(slots, torch.where(slot_row >= 0, scores, 0))


experts = differentiable("moe_experts", _Experts, lambda *given: _experts(given[:-1] + given[-1]))
up = differentiable("moe_experts", _Up, lambda *given: _project_up(*given)[0])
down = differentiable("moe_experts", _Down, lambda *given: _project_down(*given)[0])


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
        weight = *up.transposed_weight(), None, *up.transposed_factors()
        grad_hidden, grad_low = native.down(grad_pre, *weight, None, *routing)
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
    weight = *down.transposed_weight(), *down.transposed_factors()
    grad_pre, scaled_act, grad_scores, grad_low = native.down_backward(
        grad_out, *weight, pre, scores, *routing, *backward_arguments(gate)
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
