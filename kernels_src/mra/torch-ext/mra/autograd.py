"""The native attention as an autograd node. No weight is saved: the backward pass computes them again."""

from typing import Any

import torch
from torch import Tensor

from . import native, reference
from ._runtime import differentiable
from .blocks import unpack, unpack_tokens
from .reference import Budget

Options = tuple[float, bool, bool]  # the scale, whether the mode is "full", and whether TF32 is allowed


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, selection: Tensor | None, budget: Budget, options: Options
) -> Tensor:
    """Returns [batch, length, heads, dim]. Without a packed selection, it makes one within the budget."""
    if selection is None:
        return native.attention(q, k, v, mask, *budget, *options)
    return native.attend(q, k, v, *native.summarize(q, k, v, mask), selection, *options)[0]


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        selection: Tensor | None,
        budget: Budget,
        options: Options,
    ) -> Tensor:
        means, tokens = native.summarize(q, k, v, mask)
        if selection is None:
            selection = native.select(means, tokens, options[0], *budget)
        out, log_sums, peaks = native.attend(q, k, v, means, tokens, selection, *options)
        ctx.save_for_backward(q, k, v, means, tokens, selection, out, log_sums, peaks)
        ctx.options = options
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        *operands, out, log_sums, peaks = ctx.saved_tensors
        grad_q, grad_k, grad_v = native.attend_backward(
            grad_out.transpose(1, 2), out.transpose(1, 2), log_sums, peaks, *operands, *ctx.options
        )
        return grad_q.transpose(1, 2), grad_k.transpose(1, 2), grad_v.transpose(1, 2), None, None, None, None

    @staticmethod
    def replay(ctx: Any, q: Tensor, k: Tensor, v: Tensor, _: Tensor, tokens: Tensor, words: Tensor, *__: Any) -> Tensor:
        """With the blocks that the kernels chose: close scores may rank otherwise in the reference."""
        (scale, full, _), mask = ctx.options, unpack_tokens(tokens, q.shape[2])
        return reference.mra_attention(q, k, v, mask, (0, 0, 0), scale, full, unpack(words)).transpose(1, 2)


attend = differentiable("mra_attention", _Attend, _attend)
