"""The diagonal scan's native ops, each given by the shapes of its results, and its autograd node."""

from typing import Any

import torch
from torch import Tensor

from .._runtime import differentiable, native_op
from . import reference


@native_op
def diagonal_scan(a: Tensor, drive: Tensor, *_: Any) -> Tensor:
    return drive.new_empty(drive.shape)


@native_op
def diagonal_scan_backward(a: Tensor, states: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    one_step = (states.shape[0], *states.shape[2:])
    return a.new_empty(one_step), a.new_empty(states.shape), a.new_empty(one_step)


class _DiagonalScan(torch.autograd.Function):
    """Every tensor is real, and ends in an axis of one or two parts."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, drive: Tensor, state: Tensor | None, reverse: bool) -> Tensor:
        states = diagonal_scan(a, drive, state, reverse)
        ctx.save_for_backward(a, states, state)
        ctx.reverse = reverse
        return states

    @staticmethod
    def backward(ctx: Any, grad_states: Tensor) -> tuple[Tensor | None, ...]:
        a, states, state = ctx.saved_tensors
        grad_a, grad_drive, grad_state = diagonal_scan_backward(a, states, state, grad_states, ctx.reverse)
        return grad_a.sum_to_size(a.shape), grad_drive, None if state is None else grad_state, None

    @staticmethod
    def plain_backward(ctx: Any, grad_states: Tensor) -> tuple[Tensor | None, ...]:
        a, states, state = ctx.saved_tensors
        grad_a, grad_drive, grad_state = reference.diagonal_scan_backward(
            from_parts(a)[:, None],
            from_parts(states),
            None if state is None else from_parts(state),
            from_parts(grad_states),
            ctx.reverse,
        )
        return (
            to_parts(grad_a).sum_to_size(a.shape),
            to_parts(grad_drive),
            None if state is None else to_parts(grad_state),
            None,
        )


def to_parts(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor.unsqueeze(-1)


def from_parts(parts: Tensor) -> Tensor:
    return torch.view_as_complex(parts.contiguous()) if parts.shape[-1] == 2 else parts.squeeze(-1)


scan_diagonal = differentiable("diagonal_scan", _DiagonalScan, diagonal_scan)
