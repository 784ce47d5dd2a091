"""Attention without sinks on torch's FlashAttention, for 16-bit floats on CUDA.

That op takes no mask, so a `key_mask` becomes one more feature of each head. It is large in every query, as large and
negative in a hidden key, and zero in any other key. This hides any set of keys with no wait for the host.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .scores import Scores

_DEVICE = "cuda"
_MAX_HEAD_SIZE = 256
_MAX_SEQUENCES = 65_535  # They are an axis of the launch's grid.
_PACK = 8  # The op loads this many values at once, and doesn't check that they are aligned.
_HIDING = 2.0**12
_SCALES = 2.0**-10, 8.0  # between which a hidden score is far below the others, and yet is rounded by less than 16


def takes(q: Tensor, scores: Scores) -> bool:
    sequences = q.shape[0] if scores.bounds is None else scores.bounds.shape[0] - 1
    return (
        q.device.type == _DEVICE
        and q.dtype != torch.float32
        and _head_size(q, scores) <= _MAX_HEAD_SIZE
        and sequences <= _MAX_SEQUENCES
        and _SCALES[0] <= scores.scale <= _SCALES[1]
    )


def forward(q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> tuple[Tensor, Tensor]:
    """The result, and the log-sum-exp of each row as [batch, heads, queries]."""
    sequences, options = _settings(q, scores)
    out, lse, *_ = torch.ops.aten._flash_attention_forward.default(
        *_operands(q, k, v, scores), *sequences, 0.0, True, False, **options
    )
    if scores.key_mask is not None:
        lse = lse.masked_fill(lse < -0.5 * _HIDING**2 * scores.scale, -math.inf)
    return _restored(out, q), lse if scores.bounds is None else lse[None]


def backward(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scores: Scores
) -> tuple[Tensor, Tensor, Tensor]:
    sequences, options = _settings(q, scores)
    seed = q.new_empty(2, dtype=torch.uint64)  # only for dropout
    grad_q, grad_k, grad_v = torch.ops.aten._flash_attention_backward.default(
        _fitted(grad_out, scores),
        *_operands(q, k, v, scores),
        _fitted(out, scores),
        lse if scores.bounds is None else lse[0],
        *sequences,
        0.0,
        True,
        seed,
        seed,
        **options,
    )
    return _restored(grad_q, q), _restored(grad_k, k), _restored(grad_v, v)


def _settings(q: Tensor, scores: Scores) -> tuple[tuple[Any, ...], dict[str, Any]]:
    options: dict[str, Any] = {"scale": scores.scale}
    if scores.window is not None and scores.window < scores.longest:  # Decoding is faster without one.
        options |= {"window_size_left": scores.window - 1, "window_size_right": 0}
    if scores.bounds is None:
        return (None, None, q.shape[1], scores.longest), options
    longest = max(scores.longest, 2)  # With 1, the op takes no empty sequence, and lays the log-sum-exp out otherwise.
    return (scores.bounds, scores.bounds, longest, longest), options


def _operands(q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> tuple[Tensor, Tensor, Tensor]:
    size = q.shape[-1]
    q, k, v = _fitted(q, scores), _fitted(k, scores), _fitted(v, scores)
    if scores.key_mask is not None:  # Then these are copies.
        hidden = ~scores.key_mask if scores.bounds is None else ~scores.key_mask[0]
        q[..., size].fill_(_HIDING)
        k[..., size].masked_fill_(hidden[..., None], -_HIDING)
    return q, k, v


def _head_size(x: Tensor, scores: Scores) -> int:
    size = x.shape[-1] + (scores.key_mask is not None)
    return size + -size % _PACK


def _fitted(x: Tensor, scores: Scores) -> Tensor:
    """With whole, aligned packs in each head. Packed sequences lose the batch's axis."""
    if scores.bounds is not None:
        x = x[0]
    if missing := _head_size(x, scores) - x.shape[-1]:
        x = F.pad(x, (0, missing))
    *steps, last = x.stride()
    if last != 1 or x.data_ptr() % (2 * _PACK) or any(step == 0 or step % _PACK for step in steps):
        x = x.clone(memory_format=torch.contiguous_format)
    return x


def _restored(x: Tensor, like: Tensor) -> Tensor:
    return x if x.shape == like.shape else x[..., : like.shape[-1]].view(like.shape)
