"""The native attention as an autograd node. No weight is saved: the backward pass computes them again."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._ops import ops


class Attend(torch.autograd.Function):
    """Returns [batch, length, heads, dim]. Without a packed selection, it makes one within the budget."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        selection: Tensor | None,
        budget: tuple[int, int, int],
        options: tuple[float, bool, bool],
    ) -> Tensor:
        means, tokens = ops.summarize.default(q, k, v, mask)
        if selection is None:
            selection = ops.select.default(means, tokens, options[0], *budget)
        out: Tensor
        out, log_sums, peaks = ops.attend.default(q, k, v, means, tokens, selection, *options)
        ctx.save_for_backward(out, log_sums, peaks, q, k, v, means, tokens, selection)
        ctx.options = options
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        out, *saved = ctx.saved_tensors
        grads = ops.attend_backward.default(grad_out.transpose(1, 2), out.transpose(1, 2), *saved, *ctx.options)
        grad_q, grad_k, grad_v = grads
        return grad_q.transpose(1, 2), grad_k.transpose(1, 2), grad_v.transpose(1, 2), None, None, None, None
