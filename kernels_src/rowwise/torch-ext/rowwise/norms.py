"""RMS norms. decoder.h says what the native ops compute."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._runtime import (
    KERNEL_FLOATS,
    NO_WORK,
    Obstacle,
    allow_missing_grads,
    check_floats,
    checked_once,
    differentiable,
    native_op,
    obstacle_to,
    runs_natively,
)
from .native import MAX_WIDTH

# By the activation and whether it comes first. The numbers are those of NormGate in decoder.h.
_GATINGS = {("silu", True): 1, ("sigmoid", True): 2, ("silu", False): 3, ("sigmoid", False): 4}


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    groups: int = 1,
    gate: Tensor | None = None,
    gate_activation: str = "silu",
    gate_first: bool = False,
) -> Tensor:
    """`x / sqrt(mean(x^2) + eps) * (weight_offset + weight)` over the last axis, in fp32 and rounded once.

    Args:
        x: [..., width].
        weight: [width], or None. Its dtype may differ from that of `x`.
        weight_offset: 1 for models that store `weight - 1`, such as Gemma.
        groups: into how many equal parts the last axis is cut, each with a mean of its own.
        gate: like `x`. Its activation multiplies the result or, with `gate_first`, `x` before the norm.
        gate_activation: "silu" or "sigmoid".

    Returns:
        A contiguous tensor like `x`.
    """
    obstacle, gating, is_mixed = _check(
        x, weight, gate, "gate", eps, weight_offset, groups, gate_activation, gate_first
    )
    if not runs_natively("rms_norm", obstacle):
        return reference(x, weight, gate, eps, weight_offset, groups, gating)
    if not is_mixed:
        return _norm(x, weight, gate, eps, weight_offset, groups, gating)
    rows, gate = (x, gate) if gate is None or gate.dtype == x.dtype else (x.float(), gate.float())
    return _norm(rows, readable(weight, rows), gate, eps, weight_offset, groups, gating).to(x.dtype)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """The `rms_norm` of `residual + scale * x`, and that sum. Both are contiguous, in the wider of the dtypes."""
    obstacle, _, is_mixed = _check(x, weight, residual, "residual", eps, weight_offset, 1, "silu", False)
    if residual is None or not isinstance(scale, (int, float)):
        kinds = f"{type(residual).__name__} and {type(scale).__name__}"
        raise TypeError(f"expected residual as a tensor and scale as a number, got {kinds}")
    if not runs_natively("add_rms_norm", obstacle):
        return added_reference(x, residual, weight, eps, weight_offset, scale)
    if is_mixed:
        dtype = torch.promote_types(x.dtype, residual.dtype)
        x, residual = x.to(dtype), residual.to(dtype)
        weight = readable(weight, x)
    return _added_norm(x, residual, weight, eps, weight_offset, scale)


def readable(weight: Any, rows: Tensor) -> Any:
    """The kernels read a weight or a table in the dtype of the rows, or in fp32."""
    return weight if weight is None or weight.dtype == rows.dtype else weight.float()


def check_numbers(eps: float, weight_offset: float) -> None:
    for name, number in (("eps", eps), ("weight_offset", weight_offset)):
        if not isinstance(number, (int, float)):
            raise TypeError(f"expected {name} as a number, got {type(number).__name__}")


def obstacle_among(first: Tensor, *others: Tensor | None) -> Obstacle:
    """For operands that each may have any of the kernels' dtypes."""
    given = [tensor for tensor in (first, *others) if tensor is not None]
    for tensor in given:
        obstacle = obstacle_to(KERNEL_FLOATS, tensor)
        if obstacle is not None:
            return obstacle
    if any(tensor.numel() == 0 for tensor in given):
        return NO_WORK
    return None if first.shape[-1] <= MAX_WIDTH else "the kernels take rows of at most 2^30 elements"


@checked_once
def _check(
    x: Tensor,
    weight: Tensor | None,
    other: Tensor | None,
    other_name: str,
    eps: float,
    weight_offset: float,
    groups: int,
    activation: str,
    gate_first: bool,
) -> tuple[Obstacle, int, bool]:
    """The obstacle, the number of the gating, and whether the dtypes differ."""
    check_floats("x", x, None)
    if x.ndim == 0:
        raise ValueError("expected x with at least one axis, got a scalar")
    if weight is not None:
        check_floats("weight", weight, (x.shape[-1],), x, "it is as long as x's last axis")
    if other is not None:
        check_floats(other_name, other, x.shape, x)
    check_numbers(eps, weight_offset)
    if not isinstance(groups, int) or groups < 1 or x.shape[-1] % groups:
        raise ValueError(f"expected a number of groups that divides the width {x.shape[-1]}, got {groups!r}")
    if activation not in ("silu", "sigmoid"):
        raise ValueError(f"expected gate_activation as 'silu' or 'sigmoid', got {activation!r}")
    is_mixed = any(tensor is not None and tensor.dtype != x.dtype for tensor in (weight, other))
    return obstacle_among(x, weight, other), 0 if other is None else _GATINGS[activation, bool(gate_first)], is_mixed


def normalized(x: Tensor, weight: Tensor | None, eps: float, offset: float, groups: int = 1) -> Tensor:
    """In fp32 or float64."""
    parts = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(-1, (groups, x.shape[-1] // groups))
    out = (parts * torch.rsqrt(parts.square().mean(-1, keepdim=True) + eps)).flatten(-2)
    return out if weight is None else out * (offset + weight.to(out.dtype))


def reference(
    x: Tensor, weight: Tensor | None, gate: Tensor | None, eps: float, offset: float, groups: int, gating: int
) -> Tensor:
    if gate is None:
        return normalized(x, weight, eps, offset, groups).to(x.dtype)
    activation, gate_first = list(_GATINGS)[gating - 1]
    opening = (F.silu if activation == "silu" else torch.sigmoid)(gate.to(torch.promote_types(x.dtype, torch.float32)))
    out = normalized(x * opening if gate_first else x, weight, eps, offset, groups)
    return (out if gate_first else out * opening).to(x.dtype)


def added_reference(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, offset: float, scale: float
) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(x.dtype, residual.dtype)
    wide = torch.promote_types(dtype, torch.float32)  # on the CPU, `torch.add` would round the scale to 16 bits
    total = torch.add(residual.to(wide), x.to(wide), alpha=scale).to(dtype)
    return reference(total, weight, None, eps, offset, 1, 0), total


def _like(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.new_empty(tensor.shape)


@native_op
def _rms_norm(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@native_op
def _add_rms_norm(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _like(x), _like(x)


@native_op
def _rms_norm_backward(
    grad_out: Tensor, grad_sum: Tensor | None, x: Tensor, weight: Tensor | None, gate: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    return _like(x), _like(weight if rest[-1] else None), _like(gate)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, gate: Tensor | None, *options: Any) -> Tensor:
        ctx.save_for_backward(x, weight, gate)
        ctx.options = options
        return _rms_norm(x, weight, gate, *options)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        grads = _rms_norm_backward(grad_out, None, *ctx.saved_tensors, *ctx.options, ctx.needs_input_grad[1])
        return *grads, None, None, None, None

    @staticmethod
    def replay(ctx: Any, *saved: Any) -> Tensor:
        return reference(*saved, *ctx.options)


class _AddedNorm(torch.autograd.Function):
    """Saves the sum, and neither of its terms."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, weight: Tensor | None, *options: float) -> tuple[Tensor, Tensor]:
        out, total = _add_rms_norm(x, residual, weight, *options)
        ctx.save_for_backward(total, weight)
        ctx.options = options
        allow_missing_grads(ctx)
        return out, total

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_sum: Any) -> tuple[Tensor | None, ...]:
        (total, weight), (eps, offset, scale), grad_weight = ctx.saved_tensors, ctx.options, None
        if grad_out is not None:
            grad_sum, grad_weight, _ = _rms_norm_backward(
                grad_out, grad_sum, total, weight, None, eps, offset, 1, 0, ctx.needs_input_grad[2]
            )
        return _spread(grad_sum, grad_weight, scale)

    @staticmethod
    def plain_backward(ctx: Any, grad_out: Tensor | None, grad_sum: Any) -> tuple[Tensor | None, ...]:
        (total, weight), (eps, offset, scale), grad_weight = ctx.saved_tensors, ctx.options, None
        if grad_out is not None:
            factor = torch.rsqrt(total.float().square().mean(-1, keepdim=True) + eps)
            normal, grad = total * factor, grad_out.float() * (1 if weight is None else offset + weight.float())
            through_norm = factor * (grad - normal * (grad * normal).mean(-1, keepdim=True))
            grad_sum = through_norm if grad_sum is None else through_norm + grad_sum
            grad_weight = None if weight is None else (grad_out * normal).sum_to_size(weight.shape)
        return _spread(grad_sum, grad_weight, scale)


def _spread(grad_sum: Tensor | None, grad_weight: Tensor | None, scale: float) -> tuple[Tensor | None, ...]:
    return grad_sum if grad_sum is None or scale == 1 else grad_sum * scale, grad_sum, grad_weight, None, None, None


_norm = differentiable("rms_norm", _Norm, _rms_norm)
_added_norm = differentiable("add_rms_norm", _AddedNorm, _add_rms_norm)
