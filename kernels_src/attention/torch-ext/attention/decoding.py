"""Attention for one new token in each sequence: it checks its arguments and picks the way to run them."""

import torch
from torch import Tensor

from . import native, reference
from ._runtime import (
    DEVICE_TYPE,
    KERNEL_FLOATS,
    NO_WORK,
    Obstacle,
    check_dtype,
    check_floats,
    check_tensor,
    checked_once,
    mark_written,
    needs_gradient,
    obstacle_to,
    runs_natively,
)

_DTYPES = (torch.bfloat16, torch.float16) if DEVICE_TYPE == "cuda" else KERNEL_FLOATS
_WIDTHS = range(8, 257, 8) if DEVICE_TYPE == "cuda" else range(1, 257)
_MOST_SLOTS = 2**30


def decode_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    keys: Tensor,
    values: Tensor,
    position: Tensor,
    *,
    sinks: Tensor | None = None,
    key_mask: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Stores a new token's key and value in a cache, and attends to the cache. It has no gradient.

    The cache is a ring: position `p` lies in slot `p % capacity`, so a capacity of 128 is a window of 128. Slots that
    no position has reached are not read, and cost no time. A query that sees no key gives zeros.

    Args:
        q: [batch, heads, head size].
        k, v: [batch, key heads, head size], or both None if the cache has them already.
        keys, values: the cache, [batch, key heads, capacity, head size], which is updated in place. The key heads
            divide the heads.
        position: an int64 scalar on the same device, the number of tokens before the new one, padding included.
        sinks: [heads], one more score in each softmax, whose value is zero. They are not scaled.
        key_mask: bool [batch, capacity]. A slot that is False, such as padding, is not read.
        scale: of the scores. By default `head size ** -0.5`.

    Returns:
        [batch, heads, head size], in the dtype of `q` whatever autocast says.
    """
    obstacle = _check(q, k, v, keys, values, position, sinks, key_mask, scale)
    if needs_gradient(q, k, v, keys, values, sinks):
        raise ValueError(
            "expected no gradient through decode_attention, got a tensor that needs one; "
            "call it under torch.no_grad(), or use sink_attention"
        )
    if k is not None and any(size > 1 and step == 0 for one in (keys, values) for size, step in _axes(one)):
        raise ValueError("expected keys and values with memory for each slot, got an expanded view; clone them")
    scale = q.shape[2] ** -0.5 if scale is None else float(scale)
    if not runs_natively("decode_attention", obstacle):
        return reference.decode(q, k, v, keys, values, position, sinks, key_mask, scale)
    if k is not None:
        mark_written(keys, values)
    if sinks is not None and sinks.dtype == torch.float64:
        sinks = sinks.float()
    return native.decode(q, k, v, keys, values, position, sinks, key_mask, scale)


def takes(q: Tensor) -> bool:
    """Whether this build has a kernel for such queries."""
    return q.device.type == DEVICE_TYPE and q.dtype in _DTYPES and q.shape[-1] in _WIDTHS


def _axes(tensor: Tensor) -> list[tuple[int, int]]:
    return list(zip(tensor.shape, tensor.stride(), strict=True))


@checked_once
def _check(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    keys: Tensor,
    values: Tensor,
    position: Tensor,
    sinks: Tensor | None,
    key_mask: Tensor | None,
    scale: float | None,
) -> Obstacle:
    check_floats("q", q, ("batch", "heads", "head size"))
    batch, heads, size = q.shape
    check_tensor("keys", keys, (batch, "key heads", "capacity", size), q)
    _, key_heads, capacity, _ = keys.shape
    if (k is None) != (v is None):
        raise ValueError("expected both of k and v or neither, got one; pass the other too")
    token = batch, key_heads, size
    for name, tensor, shape in (("keys", keys, None), ("values", values, keys.shape), ("k", k, token), ("v", v, token)):
        if tensor is not None or name == "values":
            check_tensor(name, tensor, shape, q)
            check_dtype(name, tensor, (q.dtype,), "cast it like q")  # type: ignore[arg-type]
    if key_heads == 0 or heads % key_heads != 0:
        raise ValueError(f"expected a number of key heads that divides the {heads} heads, got {key_heads}")
    if size == 0 or not 0 < capacity <= _MOST_SLOTS:
        raise ValueError(f"expected a head size of at least 1 and 1 to 2^30 slots, got {size} and {capacity}")
    check_tensor("position", position, (), q)
    check_dtype("position", position, (torch.int64,))
    if sinks is not None:
        check_floats("sinks", sinks, (heads,), q, "give each head of q one")
    if key_mask is not None:
        check_tensor("key_mask", key_mask, (batch, capacity), q)
        check_dtype("key_mask", key_mask, (torch.bool,), "pass `mask.bool()`, which is True for the keys that count")
    if scale is not None and not isinstance(scale, (float, int)):
        raise TypeError(f"expected scale as a number, got {type(scale).__name__}")
    if q.numel() == 0:
        return NO_WORK
    obstacle = obstacle_to(_DTYPES, q, k, v, keys, values, position, sinks, key_mask)
    if obstacle is None and (size >= _WIDTHS.stop or size % _WIDTHS.step):
        return f"the kernels take head sizes up to 256, on CUDA multiples of 8, got {size}"
    return obstacle
