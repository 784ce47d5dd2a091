"""Takes transformers' ways to describe padding and packing to the scan's boundaries.

A recurrence can't skip a position. Padding before a row's tokens is a sequence of its own, and the last boundary cuts
off that after them. If padding lies between tokens, or between a cache and its next token, the tokens move to the front
of their row for each scan, and back after it. So every module finds a token where the caller put it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hub_kernels.packing import find_packing, may_have, per_token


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
    hidden: Tensor, attention_mask: Tensor | None, marks: Mapping[str, Any], *, keeps_state: bool, has_past: bool
) -> Sequences:
    """`marks` has the keyword arguments that can mark packed sequences."""
    length = hidden.shape[1]
    mask = order = first = None  # the last is where the scan finds a row's first token, if any has padding before it
    if attention_mask is not None and length > 0:
        mask = per_token("attention_mask", attention_mask, hidden, with_past=True) != 0
        mask = mask if may_have(~mask) else None
    packing = find_packing(marks, hidden, mask)
    if mask is None:
        return Sequences(None if packing is None else packing.boundaries())
    if may_have(after_padding := mask[:, 1:] & ~mask[:, :-1]):
        if has_past or may_have(after_padding.sum(1) + mask[:, 0] > 1):
            order = (~mask).to(torch.int8).argsort(dim=1, stable=True)
        else:
            first = mask.to(torch.int8).argmax(1, keepdim=True)

    end = mask.sum(1, keepdim=True)
    ends = end if first is None else torch.cat([first, end := first + end], 1)
    if packing is not None:
        starts = torch.arange(length, device=hidden.device).where(in_order(packing.starts, order), end)
        return Sequences(F.pad(torch.cat([starts[:, 1:], ends], 1).sort(1).values, (1, 0)), order, mask)
    # Padding that follows the tokens can reach nothing but the last state.
    return Sequences(F.pad(ends, (1, 0)) if first is not None or keeps_state else None, order, mask)
