"""Takes transformers' ways to describe padding and packing to the scan's boundaries.

A recurrence can't skip a position. So each row's tokens move to its front, once for the whole model, and the scan is
told where they end. That is exact for any mask, also when the row goes on from a cache.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils import is_tracing


class Sequences(NamedTuple):
    boundaries: Tensor | None = None  # [batch, sequences + 1]
    order: Tensor | None = None  # [batch, length]: the position from which each one is filled
    mask: Tensor | None = None  # bool [batch, length], before the move

    def compact(self, hidden: Tensor) -> Tensor:
        if self.order is None or self.mask is None:
            return hidden
        return hidden.masked_fill(~self.mask[..., None], 0).gather(1, self.order[..., None].expand_as(hidden))

    def restore(self, hidden: Tensor) -> Tensor:
        """Padding gets zeros. It may have seen its whole row, which a loss at its position must not learn from."""
        if self.order is None or self.mask is None:
            return hidden
        moved = hidden.gather(1, self.order.argsort(1)[..., None].expand_as(hidden).to(hidden.device))
        return moved.masked_fill(~self.mask[..., None].to(hidden.device), 0)


def find_sequences(
    hidden: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    seq_idx: Tensor | None,
    cu_seq_lens: Tensor | None,
    *,
    keeps_state: bool,
) -> Sequences:
    """Of the descriptions of packing, the last that is given counts."""
    if hidden.shape[1] == 0 or all(one is None for one in (attention_mask, position_ids, seq_idx, cu_seq_lens)):
        return Sequences()
    batch, length = hidden.shape[:2]
    mask = order = None
    if attention_mask is not None:
        mask = _per_token("attention_mask", attention_mask, hidden, with_past=True) != 0
        mask = mask if _may_have(~mask) else None
    if mask is not None:
        order = (~mask).to(torch.int8).argsort(dim=1, stable=True)

    marks, rise = None, 0  # a sequence goes on while its marks rise by this much
    if cu_seq_lens is not None:
        if cu_seq_lens.dim() != 1:
            raise ValueError(f"expected cu_seq_lens_q of shape [sequences + 1], got {list(cu_seq_lens.shape)}")
        tokens = torch.arange(batch * length, device=hidden.device).view(batch, length)
        marks = torch.bucketize(tokens, cu_seq_lens.to(tokens), right=True)
    elif seq_idx is not None:
        marks = _per_token("seq_idx", seq_idx, hidden)
    elif position_ids is not None:
        marks, rise = _per_token("position_ids", position_ids, hidden), 1

    end = hidden.new_full((batch, 1), length, dtype=torch.int64) if mask is None else mask.sum(1, keepdim=True)
    if marks is not None:
        positions = torch.arange(1, length, device=hidden.device)
        starts = ((marks if order is None else marks.gather(1, order)).diff() != rise) & (positions < end)
        if _may_have(starts):
            inner = torch.where(starts, positions, end).sort(1).values
            return Sequences(F.pad(torch.cat([inner, end], 1), (1, 0)), order, mask)
    # Padding that follows the tokens can reach nothing but the last state.
    return Sequences(F.pad(end, (1, 0)) if mask is not None and keeps_state else None, order, mask)


def _per_token(name: str, values: Tensor, hidden: Tensor, *, with_past: bool = False) -> Tensor:
    batch, length = hidden.shape[:2]
    if not isinstance(values, Tensor):
        raise TypeError(f"expected {name} as a tensor, got {type(values).__name__}")
    fits = values.dim() == 2 and values.shape[0] in (1, batch)
    if not fits or values.shape[1] < length or (values.shape[1] > length and not with_past):
        raise ValueError(f"expected {name} of shape [{batch}, {length}], got {list(values.shape)}")
    return values[:, -length:].to(hidden.device).expand(batch, length)


def _may_have(flags: Tensor) -> bool:
    """Waits for the device once, to spare every layer some work. A graph has to serve all values."""
    return is_tracing(flags) or bool(flags.any())
