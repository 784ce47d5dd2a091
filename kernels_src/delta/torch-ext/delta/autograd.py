"""The native ops, each given by the shapes of its results, and their autograd node."""

from typing import Any

import torch
from torch import Tensor

from . import reference
from ._runtime import allow_missing_grads, differentiable, native_op


def _new_state(q: Tensor, v: Tensor, sequences: int) -> Tensor:
    return q.new_empty(sequences, v.shape[2], q.shape[3], v.shape[3], dtype=torch.float32)


@native_op
def delta_rule(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    """The last state has no sequences unless it is asked for."""
    cu_seqlens, return_state = others[3], others[6]
    sequences = q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    return v.new_empty(v.shape), _new_state(q, v, sequences if return_state else 0)


@native_op
def delta_rule_backward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None, *_: Any
) -> tuple[Tensor, ...]:
    grad_state = _new_state(q, v, 0 if state is None else state.shape[0])
    return *(one.new_empty(one.shape) for one in (q, k, v, g, beta)), grad_state


@native_op
def delta_step(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return v.new_empty(v.shape)


class _DeltaRule(torch.autograd.Function):
    """Only the inputs are saved: the backward pass computes the states again."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        state: Tensor | None,
        cu_seqlens: Tensor | None,
        normalize_qk: bool,
        scale: float,
        return_state: bool,
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(q, k, v, g, beta, state, cu_seqlens)
        ctx.normalize_qk, ctx.scale, ctx.return_state = normalize_qk, scale, return_state
        allow_missing_grads(ctx)
        return delta_rule(q, k, v, g, beta, state, cu_seqlens, normalize_qk, scale, return_state)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor | None, grad_last: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, g, beta, state, cu_seqlens = ctx.saved_tensors
        given = (torch.zeros_like(v) if grad_y is None else grad_y, grad_last if ctx.return_state else None)
        grads = delta_rule_backward(q, k, v, g, beta, state, cu_seqlens, ctx.normalize_qk, ctx.scale, *given)
        return *grads[:5], None if state is None else grads[5], None, None, None, None

    @staticmethod
    def replay(ctx: Any, *saved: Any) -> tuple[Tensor, Tensor]:
        arguments: tuple[Any, ...] = (*saved, ctx.normalize_qk, ctx.scale)
        y, last = reference.delta_rule(*arguments)
        return y, last if ctx.return_state else last[:0]


run = differentiable("gated_delta_rule", _DeltaRule, delta_rule)
