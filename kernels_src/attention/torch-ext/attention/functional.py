"""The op: it checks its arguments, brings them into one form and picks the way to run them."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from . import autograd, reference
from ._runtime import (
    KERNEL_FLOATS,
    NO_WORK,
    Obstacle,
    autocast,
    check_dtype,
    check_floats,
    check_tensor,
    checked_once,
    obstacle_to,
    read_values,
    runs_natively,
    show,
)
from .scores import Scores, valid_bounds

_MAX_TOKENS = 2**31 - 1  # Positions are counted in 32 bits.


def sink_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None = None,
    *,
    window: int | None = None,
    scale: float | None = None,
    key_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Causal attention in which each head has a sink: one more score in every softmax, whose value is zero.

    The last query is at the last key. A query that sees no key gives zeros.

    Args:
        q: [batch, heads, queries, head size].
        k, v: [batch, key heads, keys, head size]. The key heads divide the heads. `v` may have another head size.
        sinks: [heads], in any floating-point dtype. They are not scaled.
        window: how many keys a query sees at most, counting its own.
        scale: of the scores. By default `head size ** -0.5`.
        key_mask: bool [batch, keys]. No query sees a key that is False, such as padding.
        cu_seqlens: [sequences + 1], the boundaries of packed sequences, rising from 0 to `batch * queries`. There must
            be as many keys as queries.
        max_seqlen: no packed sequence is longer. On CUDA this saves time if there are many.

    Returns:
        [batch, heads, queries, v's head size], whose `transpose(1, 2)` is contiguous.
    """
    q, k, v = autocast(q, k, v)
    obstacle = _check(q, k, v, sinks, window, scale, key_mask, cu_seqlens, max_seqlen)
    (batch, heads, queries, size), longest, value_size = q.shape, k.shape[2], v.shape[3]
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    bounds = None
    if cu_seqlens is not None:
        longest = batch * queries
        _check_bounds(cu_seqlens, longest, max_seqlen)
        bounds = valid_bounds(cu_seqlens, longest)
        q, k, v = (x.flatten(0, 1)[None] for x in (q, k, v))
        key_mask = None if key_mask is None else key_mask.flatten()[None]
        if max_seqlen is not None:  # If it is too small, rows are left out. That can't be refused without a wait.
            longest = min(longest, max_seqlen)
            sinks = q.new_full((heads,), -math.inf) if sinks is None else sinks
            sinks = torch.where(bounds.diff().max() > max_seqlen, math.nan, sinks)
    window = None if window is None else min(window, _MAX_TOKENS)
    scores = Scores(key_mask, bounds, longest, window, size**-0.5 if scale is None else float(scale))

    if not runs_natively("sink_attention", obstacle):
        out = reference.attend(q, k, v, sinks, scores)
    else:
        if sinks is not None and sinks.dtype == torch.float64:
            sinks = sinks.float()
        if value_size == size:
            out = autograd.attend(q, k, v, sinks, *scores)
        else:  # Torch's fused attention has one head size.
            q, k, v = (F.pad(x, (0, max(size, value_size) - x.shape[3])) for x in (q, k, v))
            out = autograd.attend(q, k, v, sinks, *scores)[..., :value_size].contiguous()
    return (out if bounds is None else out.view(batch, queries, heads, value_size)).transpose(1, 2)


@checked_once
def _check(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    window: int | None,
    scale: float | None,
    key_mask: Tensor | None,
    cu_seqlens: Tensor | None,
    max_seqlen: int | None,
) -> Obstacle:
    _check_operands(q, k, v)
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    if sinks is not None:
        check_floats("sinks", sinks, (heads,), q, "give each head of q one")
    if key_mask is not None:
        check_tensor("key_mask", key_mask, (batch, keys), q)
        check_dtype("key_mask", key_mask, (torch.bool,), "pass `mask.bool()`, which is True for the keys that count")
    if cu_seqlens is not None:
        check_tensor("cu_seqlens", cu_seqlens, ("sequences + 1",), q, "count the tokens through the whole batch")
        check_dtype("cu_seqlens", cu_seqlens, (torch.int32, torch.int64))
        if cu_seqlens.shape[0] < 2:
            raise ValueError(f"expected cu_seqlens with at least 2 boundaries, got {show(cu_seqlens.shape)}")
        if keys != queries:
            raise ValueError(f"expected as many keys as queries with cu_seqlens, got {keys} and {queries}")
    elif max_seqlen is not None:
        raise ValueError("expected cu_seqlens with max_seqlen, got None; pass both or neither")
    for name, count in (("window", window), ("max_seqlen", max_seqlen)):
        if count is not None and (not isinstance(count, (int, torch.SymInt)) or isinstance(count, bool)):
            raise TypeError(f"expected {name} as an int, got {type(count).__name__}")
        if count is not None and count < 1:
            raise ValueError(f"expected a {name} of at least 1, got {count}; pass None for no limit")
    if scale is not None and not isinstance(scale, (float, int)):
        raise TypeError(f"expected scale as a number, got {type(scale).__name__}")
    obstacle = obstacle_to(KERNEL_FLOATS, q, k, v, sinks, key_mask, cu_seqlens)
    return NO_WORK if q.numel() == 0 or v.numel() == 0 else obstacle


def _check_operands(q: Tensor, k: Tensor, v: Tensor) -> None:
    check_floats("q", q, ("batch", "heads", "queries", "head size"))
    batch, heads, queries, size = q.shape
    check_tensor("k", k, (batch, "key heads", "keys", size), q)
    check_tensor("v", v, (*k.shape[:3], "head size"), q)
    check_dtype("k", k, (q.dtype,), "cast it like q")
    check_dtype("v", v, (q.dtype,), "cast it like q")
    if k.shape[1] == 0 or heads % k.shape[1] != 0:
        raise ValueError(
            f"expected a number of key heads that divides the {heads} heads, got {k.shape[1]}; heads are axis 1"
        )
    if size == 0:
        raise ValueError("expected a head size of at least 1, got 0")
    if batch * queries > _MAX_TOKENS or batch * k.shape[2] > _MAX_TOKENS:
        raise ValueError(f"expected fewer than 2^31 tokens, got {batch * max(queries, k.shape[2])}; split the batch")


def _check_bounds(cu_seqlens: Tensor, tokens: int, max_seqlen: int | None) -> None:
    """Only on the CPU, where reading them costs no wait."""
    bounds = read_values(cu_seqlens) if cu_seqlens.is_cpu else None
    if bounds is None:
        return
    lengths = [stop - start for start, stop in pairwise(bounds)]
    if bounds[0] != 0 or bounds[-1] != tokens or min(lengths) < 0:
        raise ValueError(f"expected cu_seqlens that rise from 0 to the batch's {tokens} tokens, got {cu_seqlens}")
    if max_seqlen is not None and max(lengths) > max_seqlen:
        raise ValueError(f"expected a max_seqlen of at least {max(lengths)}, got {max_seqlen}; raise it or pass None")
