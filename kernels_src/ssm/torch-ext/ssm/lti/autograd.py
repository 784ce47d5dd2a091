"""The time-invariant scan's native ops, each given by the shapes of its results, and its autograd node."""

from typing import Any

import torch
from torch import Tensor

from .._runtime import differentiable, native_op
from . import reference


@native_op
def lti_scan(u: Tensor, a: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return u.new_empty(u.shape), a.new_empty(*u.shape[1:3], a.shape[1])


@native_op
def lti_scan_backward(u: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, *others: Any) -> tuple[Tensor, ...]:
    heads = u.shape[1] if others[-1] else 0
    grads = [tensor.new_empty(heads, *tensor.shape[1:]) for tensor in (a, b, c, d)]
    return u.new_empty(u.shape), *grads, a.new_empty(*u.shape[1:3], a.shape[1])


class _LtiScan(torch.autograd.Function):
    """No state is saved: the backward pass computes them again."""

    @staticmethod
    def forward(
        ctx: Any, u: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(u, a, b, c, d, state)
        y, last = lti_scan(u, a, b, c, d, state)
        return y, last

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor, grad_last: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad
        grads = lti_scan_backward(*ctx.saved_tensors, grad_y, grad_last, any(needed[1:5]))
        return tuple(grad if wanted else None for grad, wanted in zip(grads, needed, strict=True))

    @staticmethod
    def replay(ctx: Any, *saved: Any) -> tuple[Tensor, Tensor]:
        return reference.lti_scan(*saved)


scan_system = differentiable("lti_scan", _LtiScan, lti_scan)
