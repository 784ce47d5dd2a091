"""A linear layer with a low-rank term, on torch's own products. Their epilogues do all the scaling and adding."""

from typing import Any

import torch
from torch import Tensor, addmm, is_grad_enabled, mm
from torch._C import _is_any_autocast_enabled, _len_torch_dispatch_stack
from torch.nn.functional import linear

from ... import ops


def lora_linear(
    rows: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float, kept: Tensor | None
) -> Tensor:
    """`rows @ weight.T + bias + scale * (rows * kept) @ a.T @ b.T`, for matrices of one dtype and a boolean `kept`."""
    if is_grad_enabled() and torch._C._any_requires_grad(rows, weight, bias, a, b):
        out: Tensor = _LoraLinear.apply(rows, weight, bias, a, b, scale, kept)
        return out
    return _forward(rows, weight, bias, a, b, scale, kept)[0]


def packed_lora_linear(
    rows: Tensor, weight: ops.PackedWeight, bias: Tensor | None, a: Tensor, b: Tensor, scale: float, kept: Tensor | None
) -> Tensor:
    """The same, over a packed weight."""
    narrow = linear(rows if kept is None else rows * kept, a)
    return addmm(ops.packed_linear(rows, weight, bias), narrow, b.t(), alpha=scale)


def kept_by_dropout(x: Tensor, chance: float, dtype: torch.dtype) -> Tensor:
    """The mask that dropout would draw for `x.to(dtype)`. On a GPU, it depends on the dtype and on the layout."""
    if x.is_cpu:
        return torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - chance)
    return torch.native_dropout(x.detach() if x.dtype is dtype else torch.empty_like(x, dtype=dtype), chance, True)[1]


def _forward(
    rows: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float, kept: Tensor | None
) -> tuple[Tensor, Tensor]:
    narrow = linear(rows if kept is None else rows * kept, a)
    # Selective checkpointing, which is a dispatch mode, may keep a product's result.
    add = addmm if _len_torch_dispatch_stack() else Tensor.addmm_
    if bias is None:
        return add(linear(narrow, b), rows, weight.t(), beta=scale), narrow
    return add(addmm(bias, narrow, b.t(), alpha=scale), rows, weight.t()), narrow


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float, kept: Any
    ) -> Tensor:
        out, narrow = _forward(rows, weight, bias, a, b, scale, kept)
        ctx.save_for_backward(rows, weight, a, b, narrow, kept)
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, a, b, narrow, kept = ctx.saved_tensors
        for_rows, for_weight, for_bias, for_a, for_b, _, _ = ctx.needs_input_grad
        dropped = rows if kept is None else rows * kept
        if is_grad_enabled():  # This pass is differentiated, and the saved product has no history.
            narrow = linear(dropped, a)
        # With beta=0, the first argument only gives the shape.
        grad_narrow = addmm(narrow, grad, b, beta=0, alpha=ctx.scale)
        grad_b = addmm(b, grad.t(), narrow, beta=0, alpha=ctx.scale) if for_b else None
        grad_a = mm(grad_narrow.t(), dropped) if for_a else None
        grad_rows = None
        if for_rows:
            add = addmm if _is_any_autocast_enabled() else Tensor.addmm_  # Autocast skips an op that works in place.
            grad_rows = add(mm(grad_narrow, a) if kept is None else mm(grad_narrow, a).mul_(kept), grad, weight)
        grad_weight = mm(grad.t(), rows) if for_weight else None
        return grad_rows, grad_weight, grad.sum(0) if for_bias else None, grad_a, grad_b, None, None
