"""Takes transformers' ways to describe padding and packing to the scan's boundaries.

A recurrence can't skip a position. Padding before a row's tokens is a sequence of its own, and the last boundary cuts
off that after them. If padding lies between tokens, or between a cache and its next token, the tokens move to the front
of their row for each scan, and back after it. So every module finds a token where the caller put it.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils import is_tracing


class Sequences(NamedTuple):
    boundaries: Tensor | None = None  # [batch, sequences + 1]
    order: Tensor | None = None  # [batch, length]: the position from which the scan takes each one
    mask: Tensor | None = None  # bool [batch, length]

    def without_padding(self, hidden: Tensor) -> Tensor:
        """Padding gets zeros. It may have seen its whole row, which a loss at its position must not learn from."""
        return hidden if self.mask is None else hidden.masked_fill(~self.mask[..., None].to(hidden.device), 0)


def in_order(tensor: Tensor, order: Tensor | None) -> Tensor:
    """[batch, length, ...] with each row's positions in that order."""
    return tensor if order is None else tensor.gather(1, _spread(order, tensor))


def in_place_again(tensor: Tensor, order: Tensor | None) -> Tensor:
    return tensor if order is None else torch.empty_like(tensor).scatter_(1, _spread(order, tensor), tensor)


def _spread(order: Tensor, tensor: Tensor) -> Tensor:
    return order.to(tensor.device).view(*order.shape, *[1] * (tensor.dim() - 2)).expand_as(tensor)


def find_sequences(
    hidden: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    seq_idx: Tensor | None,
    cu_seq_lens: Tensor | None,
    *,
    keeps_state: bool,
    has_past: bool,
) -> Sequences:
    """Of the descriptions of packing, the last that is given counts."""
    if hidden.shape[1] == 0 or all(one is None for one in (attention_mask, position_ids, seq_idx, cu_seq_lens)):
        return Sequences()
    batch, length = hidden.shape[:2]
    mask = order = first = None  # the last is where the scan finds a row's first token, if any has padding before it
    if attention_mask is not None:
        mask = _per_token("attention_mask", attention_mask, hidden, with_past=True) != 0
        mask = mask if may_have(~mask) else None
    if mask is not None and may_have(after_padding := mask[:, 1:] & ~mask[:, :-1]):
        if has_past or may_have(after_padding.sum(1) + mask[:, 0] > 1):
            order = (~mask).to(torch.int8).argsort(dim=1, stable=True)
        else:
            first = mask.to(torch.int8).argmax(1, keepdim=True)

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
    ends = end if first is None else torch.cat([first, end := first + end], 1)
    if marks is not None:
        positions = torch.arange(1, length, device=hidden.device)
        starts = (in_order(marks, order).diff() != rise) & (positions < end)
        starts = starts if first is None else starts & (positions > first)
        if may_have(starts):
            boundaries = torch.cat([torch.where(starts, positions, end), ends], 1).sort(1).values
            return Sequences(F.pad(boundaries, (1, 0)), order, mask)
    # Padding that follows the tokens can reach nothing but the last state.
    bounded = first is not None or (mask is not None and keeps_state)
    return Sequences(F.pad(ends, (1, 0)) if bounded else None, order, mask)


def _per_token(name: str, values: Tensor, hidden: Tensor, *, with_past: bool = False) -> Tensor:
    batch, length = hidden.shape[:2]
    if not isinstance(values, Tensor):
        raise TypeError(f"expected {name} as a tensor, got {type(values).__name__}")
    fits = values.dim() == 2 and values.shape[0] in (1, batch)
    if not fits or values.shape[1] < length or (values.shape[1] > length and not with_past):
        raise ValueError(f"expected {name} of shape [{batch}, {length}], got {list(values.shape)}")
    return values[:, -length:].to(hidden.device).expand(batch, length)


def may_have(flags: Tensor) -> bool:
    """Waits for the device, to spare every layer some work. A graph has to serve all values."""
    return is_tracing(flags) or bool(flags.any())
