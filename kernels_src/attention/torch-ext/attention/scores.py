"""Which scores count, and their scale. From here on, q, k and v are [batch, length, heads, head size]."""

from typing import NamedTuple

import torch
from torch import Tensor


class Scores(NamedTuple):
    key_mask: Tensor | None  # bool [batch, keys]
    bounds: Tensor | None  # of packed sequences, in a batch of one row: int32, rising from 0 to the length
    longest: int  # No sequence has more keys.
    window: int | None
    scale: float


def valid_bounds(cu_seqlens: Tensor, length: int) -> Tensor:
    """Valid boundaries stay as they are, and no others can lead out of bounds. No value is read on the host."""
    inner = cu_seqlens[:-1].clamp(0, length).int()
    inner = torch.cat([inner.new_zeros(1), inner[1:], inner.new_full((1,), length)])
    return inner.cummax(0).values


def sequence_starts(bounds: Tensor, places: Tensor) -> Tensor:
    return bounds[torch.searchsorted(bounds, places, right=True) - 1]


def visible(scores: Scores, places: Tensor, start: int, stop: int) -> Tensor:
    """Whether queries, given by their places among the keys, see the keys in a range: [batch or 1, queries, keys]."""
    keys = torch.arange(start, stop, device=places.device)
    seen = keys <= places[None, :, None]
    if scores.window is not None:
        seen = seen & (keys > places[:, None] - scores.window)
    if scores.bounds is not None:
        seen = seen & (keys >= sequence_starts(scores.bounds, places)[:, None])
    if scores.key_mask is not None:
        seen = seen & scores.key_mask[:, None, start:stop]
    return seen
