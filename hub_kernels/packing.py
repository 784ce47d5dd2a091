"""Finds the packed sequences of a batch, for the adapters and for our own models.

A batch can mark them in three ways, and a sequence starts wherever any of its marks says so:

- `position_ids` [batch, length] step back, or stay at the row's lowest position.
- `seq_idx` [batch, length] changes.
- `cu_seq_lens_q` or `cu_seqlens` [sequences + 1] has a bound. Bounds count through the rows, padding included.

The marks of padding mean nothing. A row's first token starts nothing either, so it may go on from a cache.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils import is_tracing

BOUNDS = ("cu_seq_lens_q", "cu_seqlens")
MARKS = ("position_ids", "seq_idx", *BOUNDS)


class Packing(NamedTuple):
    """Padding counts to the sequence before it, or else to the first. Only `flattened` waits for the device."""

    starts: Tensor  # bool [batch, length]: the first token of each sequence but a row's first
    tokens: Tensor | None = None  # bool [batch, length]: False for padding

    def numbers(self) -> Tensor:
        """int32 [batch, length]: the number of each position's sequence in its row, from 0."""
        return self.starts.cumsum(1, dtype=torch.int32)

    def positions(self) -> Tensor:
        """[batch, length]: how many tokens of its sequence come before each token."""
        tokens = torch.ones_like(self.starts) if self.tokens is None else self.tokens
        before = tokens.cumsum(1) - tokens.long()
        return (before - before.where(self.starts, 0).cummax(1).values).where(tokens, 0)

    def boundaries(self) -> Tensor:
        """[batch, length + 1]: `cu_seqlens` for each row, as our recurrent ops take it. The row's end repeats."""
        length = self.starts.shape[1]
        return F.pad(_index(self.starts).where(self.starts, length).sort(1).values, (1, 0))

    def without_mask(self) -> "Packing":
        """For layers that take no mask and have no past: each run of padding becomes a sequence of its own."""
        if self.tokens is None:
            return self
        changes = F.pad(self.tokens[:, 1:] != self.tokens[:, :-1], (1, 0))
        require(
            ~(changes & self.tokens) | self.starts | (self.tokens.cumsum(1) == 1),
            "expected padding only before or after each packed sequence, got some within one; "
            'remove it, or use attn_implementation="sdpa"',
        )
        return Packing(self.starts | changes)

    def flattened(self) -> tuple[Tensor, int]:
        """int32 `cu_seqlens` through all rows, and the longest length, as flash attention takes them.

        Each run of padding is a sequence too. A graph has to serve all values, so there the tensor has
        room for a sequence at each position and repeats its end, and the length is a row's.
        """
        batch, length = self.starts.shape
        starts = (self.without_mask().starts | (_index(self.starts) == 0)).view(1, -1)
        if not is_readable(starts):
            return Packing(starts & (_index(starts) > 0)).boundaries()[0].int(), length
        bounds = F.pad(starts[0].cpu().nonzero()[:, 0], (0, 1), value=batch * length)
        return bounds.to(starts.device, torch.int32), int(bounds.diff().max())


def find_packing(marks: Mapping[str, Any], inputs: Tensor, tokens: Tensor | None = None) -> Packing | None:
    """The packing of inputs [batch, length, ...], or None if each row is known to hold one sequence.

    Batches that aren't packed have `position_ids` too. So if those are the only mark, this waits for the device to see
    whether they restart, but not in a graph. Other marks are taken at their word.

    Args:
        marks: a model's keyword arguments. Only those of `MARKS` are read.
        tokens: bool [batch, length], with False for padding.
    """
    given = [name for name in MARKS if marks.get(name) is not None]
    if not given or inputs.shape[1] <= 1 or inputs.shape[0] == 0:
        return None
    index = _index(inputs)
    if tokens is None:
        previous = (index - 1).expand(inputs.shape[:2])
    else:
        previous = F.pad(index.where(tokens, -1).cummax(1).values[:, :-1], (1, 0), value=-1)

    starts = torch.zeros_like(previous, dtype=torch.bool)
    for name in given:
        values = _numbers_between(name, marks[name], inputs) if name in BOUNDS else per_token(name, marks[name], inputs)
        before = values.gather(1, previous.clamp(min=0))
        if name == "position_ids":
            # `generate` steps back after right padding, and the patches of an image may share a position.
            lowest = (values if tokens is None else values.where(tokens, values.amax(1, True))).amin(1, True)
            starts = starts | (values == lowest) | ((values < before) & (previous == index - 1))
        else:
            starts = starts | (values != before)
    starts = starts & (previous >= 0) if tokens is None else starts & (previous >= 0) & tokens
    return None if given == ["position_ids"] and not may_have(starts) else Packing(starts, tokens)


def per_token(name: str, values: Tensor, inputs: Tensor, *, with_past: bool = False) -> Tensor:
    """A mark or a mask as [batch, length], on the inputs' device. One row may stand for all."""
    batch, length = inputs.shape[:2]
    if not isinstance(values, Tensor):
        raise TypeError(f"expected {name} as a tensor, got {type(values).__name__}")
    fits = values.dim() == 2 and values.shape[0] in (1, batch)
    if not fits or values.shape[1] < length or (values.shape[1] > length and not with_past):
        raise ValueError(
            f"expected {name} of shape [{batch}, {length}] like the input, got {list(values.shape)}; "
            "give one value for each token"
        )
    return values[:, values.shape[1] - length :].to(inputs.device).expand(batch, length)


def may_have(flags: Tensor) -> bool:
    """Waits for the device, to spare every layer some work. A graph has to serve all values."""
    return not is_readable(flags) or bool(flags.any())


def require(condition: Tensor, message: str) -> None:
    """Raises a ValueError unless all values are true. In a graph, it is an assertion."""
    if not is_readable(condition):
        torch._assert_async(condition.all(), message)
    elif not condition.all():
        raise ValueError(message)


def is_readable(tensor: Tensor) -> bool:
    """Whether the host can have the values: not while a graph is traced or captured."""
    return not (is_tracing(tensor) or tensor.is_meta)


def _numbers_between(name: str, bounds: Any, inputs: Tensor) -> Tensor:
    batch, length = inputs.shape[:2]
    bounds = torch.as_tensor(bounds)
    if bounds.dim() != 1:
        raise ValueError(f"expected {name} of shape [sequences + 1], got {list(bounds.shape)}")
    checks = bounds.is_cpu and is_readable(bounds)  # A GPU would have to stop for it.
    if checks and ((bounds.diff() < 0).any() or (bounds < 0).any() or (bounds > batch * length).any()):
        raise ValueError(
            f"expected {name} to rise from 0 to the input's {batch * length} positions, got {bounds}; "
            "give the running sum of the sequences' lengths"
        )
    places = torch.arange(batch * length, device=inputs.device).view(batch, length)
    return torch.bucketize(places, bounds.to(places).contiguous(), right=True)


def _index(rows: Tensor) -> Tensor:
    return torch.arange(rows.shape[1], device=rows.device)
