"""The native time-invariant scans as autograd nodes, and the shapes of their results for tracing."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import native
from ._ops import add_op_namespace_prefix, ops


class LtiScan(torch.autograd.Function):
    """No state is saved: the backward pass computes them again."""

    @staticmethod
    def forward(
        ctx: Any, u: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(u, a, b, c, d, state)
        y, last = ops.lti_scan.default(u, a, b, c, d, state)
        return y, last

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor, grad_last: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad
        grads = ops.lti_scan_backward.default(*ctx.saved_tensors, grad_y, grad_last, any(needed[1:5]))
        return tuple(grad if wanted else None for grad, wanted in zip(grads, needed, strict=True))


class DiagonalScan(torch.autograd.Function):
    """Every tensor is real, and ends in an axis of one or two parts."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, drive: Tensor, state: Tensor | None, reverse: bool) -> Tensor:
        states: Tensor = ops.diagonal_scan.default(a, drive, state, reverse)
        ctx.save_for_backward(a, states, state)
        ctx.reverse = reverse
        return states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_states: Tensor) -> tuple[Tensor | None, ...]:
        a, states, state = ctx.saved_tensors
        grad_a, grad_drive, grad_state = ops.diagonal_scan_backward.default(a, states, state, grad_states, ctx.reverse)
        return grad_a.sum_to_size(a.shape), grad_drive, None if state is None else grad_state, None


def _lti_scan(u: Tensor, a: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return u.new_empty(u.shape), a.new_empty(*u.shape[1:3], a.shape[1])


def _lti_scan_backward(u: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, *others: object) -> tuple[Tensor, ...]:
    heads = u.shape[1] if others[-1] else 0
    grad_u, grad_state = _lti_scan(u, a)
    return grad_u, *(tensor.new_empty(heads, *tensor.shape[1:]) for tensor in (a, b, c, d)), grad_state


def _diagonal_scan(a: Tensor, drive: Tensor, *_: object) -> Tensor:
    return drive.new_empty(drive.shape)


def _diagonal_scan_backward(a: Tensor, states: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    one_step = (states.shape[0], *states.shape[2:])
    return a.new_empty(one_step), a.new_empty(states.shape), a.new_empty(one_step)


if native.DEVICE_TYPE is not None:
    for _fake in (_lti_scan, _lti_scan_backward, _diagonal_scan, _diagonal_scan_backward):
        torch.library.register_fake(add_op_namespace_prefix(_fake.__name__[1:]), _fake)
