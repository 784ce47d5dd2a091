"""Attention without sinks, one block of queries at a time, each with only the range of keys that it may see.

The CPU runs a block on torch's fused attention. On CUDA, for what FlashAttention doesn't take, it is plain products.
In a block, the heads that share their keys count as more queries: tensors are [batch, key heads, rows, head size].
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ._runtime import without_autocast
from .scores import Scores, sequence_starts, visible

_FUSED_DEVICE = "cpu"
_FUSED_ROWS, _LEAST_FUSED_QUERIES = 512, 32
_PLAIN_QUERIES = 256


def forward(q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> tuple[Tensor, Tensor]:
    """The result, and the log-sum-exp of each row as [batch, heads, queries]."""
    out, lse = q.new_zeros(q.shape), q.new_full((*q.shape[:3], 1), math.inf, dtype=torch.float32)
    attend = _fused if q.device.type == _FUSED_DEVICE else _plain
    with without_autocast(q):
        for queries, keys, bias in _blocks(q, k, scores):
            part, part_lse = attend(_rows(q, queries, k), _keys(k, keys), _keys(v, keys), bias, scores.scale)
            _put_rows(out, queries, part)
            _put_rows(lse, queries, part_lse[..., None])
    return out, lse[..., 0].mT


def backward(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scores: Scores
) -> tuple[Tensor, Tensor, Tensor]:
    grad_q = q.new_zeros(q.shape)
    grad_k, grad_v = (k.new_zeros(k.shape, dtype=torch.float32) for _ in range(2))
    differentiate = _fused_backward if q.device.type == _FUSED_DEVICE else _plain_backward
    with without_autocast(q):
        for queries, keys, bias in _blocks(q, k, scores):
            grad, rows, result, sums = (_rows(x, queries, k) for x in (grad_out, q, out, lse.mT[..., None]))
            parts = differentiate(grad, rows, _keys(k, keys), _keys(v, keys), result, sums[..., 0], bias, scores.scale)
            _put_rows(grad_q, queries, parts[0])
            _keys(grad_k, keys).add_(parts[1])
            _keys(grad_v, keys).add_(parts[2])
    return grad_q, grad_k.to(k.dtype), grad_v.to(v.dtype)


def _blocks(q: Tensor, k: Tensor, scores: Scores) -> Iterator[tuple[slice, slice, Tensor]]:
    """The queries, their keys, and what to add to their scores. Queries that precede all keys are left out."""
    group, shift = q.shape[2] // k.shape[2], k.shape[1] - q.shape[1]
    step = max(_FUSED_ROWS // group, _LEAST_FUSED_QUERIES) if q.device.type == _FUSED_DEVICE else _PLAIN_QUERIES
    for first in range(max(shift, 0), k.shape[1], step):
        stop = min(first + step, k.shape[1])
        places = torch.arange(first, stop, device=q.device)
        start = max(first + 1 - (scores.window or scores.longest), 0)
        if scores.bounds is not None and q.is_cpu:
            start = max(start, int(sequence_starts(scores.bounds, places[:1])))
        bias = torch.where(visible(scores, places, start, stop), q.new_zeros(()), -math.inf)
        yield slice(first - shift, stop - shift), slice(start, stop), bias.repeat(1, group, 1)[:, None]


def _rows(x: Tensor, queries: slice, k: Tensor) -> Tensor:
    return x[:, queries].transpose(1, 2).reshape(k.shape[0], k.shape[2], -1, x.shape[3]).contiguous()


def _put_rows(x: Tensor, queries: slice, rows: Tensor) -> None:
    target = x[:, queries].transpose(1, 2).unflatten(1, (rows.shape[1], -1))
    target.copy_(rows.view(target.shape))


def _keys(x: Tensor, keys: slice) -> Tensor:
    """The fused op reads the last axis as if it were dense."""
    part = x[:, keys].transpose(1, 2)
    return part if part.stride(-1) == 1 else part.contiguous()


def _fused(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias, scale=scale)


def _fused_backward(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, bias: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad_out, q, k, v, out, lse, 0.0, False, attn_mask=bias, scale=scale
    )


def _plain(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    weights = torch.add(bias, q.float() @ k.float().mT, alpha=scale)
    top = weights.amax(-1, keepdim=True)
    top.masked_fill_(top == -math.inf, math.inf)
    total = weights.sub_(top).exp_().sum(-1, keepdim=True).clamp_min_(1)  # It is less only without a key.
    return (weights @ v.float()).div_(total), (top + total.log())[..., 0]


def _plain_backward(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, bias: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    grad_out, q, k, v = grad_out.float(), q.float(), k.float(), v.float()
    weights = torch.add(bias, q @ k.mT, alpha=scale).sub_(lse[..., None]).exp_()
    grad_scores = (grad_out @ v.mT).sub_((grad_out * out).sum(-1, keepdim=True)).mul_(weights)
    return (grad_scores @ k).mul_(scale), (grad_scores.mT @ q).mul_(scale), weights.mT @ grad_out
