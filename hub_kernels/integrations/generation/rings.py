"""The keys and values of a captured step. Each layer has a ring, in which position p lies in slot p % capacity.

A layer without a window has a ring that never wraps.
"""

from typing import Any

import torch
from torch import Tensor

from ..deferred import Deferred


class UnreplayableError(Exception):
    """Its message tells `report` why a step runs eagerly."""


class Ring:
    """Mixed into a copy of one of transformers' cache layers. As with a static cache, its length is a tensor."""

    position: Tensor
    capacity: int
    keys: Any
    values: Any
    new: tuple[Tensor, Tensor] | None = None  # this step's key and value, until they are stored
    updates = 0

    def update(self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple["Stored", "Stored"]:
        for one, ring in ((key, self.keys), (value, self.values)):
            if type(one) is not Tensor or one.shape != (*ring.shape[:2], 1, ring.shape[3]):
                raise UnreplayableError("a step stores other than one key and value for each head")
        self.new, self.updates = (key, value), self.updates + 1
        return Stored(self, self.keys), Stored(self, self.values)

    def get_seq_length(self) -> Tensor:
        return self.position

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.capacity, 0

    def store(self) -> None:
        if self.new is not None:
            slot = (self.position % self.capacity)[None]
            for ring, one in zip((self.keys, self.values), self.new, strict=True):
                ring.index_copy_(2, slot, one.to(ring.dtype))
            self.new = None

    def take(self, layer: Any, length: int) -> None:
        """Moves a stock layer's tensors here. Stock attention reads every slot, so an unused one holds zeros."""
        for name in ("keys", "values"):
            stock, ring = getattr(layer, name), getattr(self, name)
            if ring is None:
                with torch.inference_mode(False):
                    setattr(self, name, ring := stock.new_empty(*stock.shape[:2], self.capacity, stock.shape[3]))
            ring.zero_()
            slots = self._slots(ring, length)
            for part, given in zip(slots, stock.split([one.shape[2] for one in slots], 2), strict=True):
                part.copy_(given)
        layer.keys = layer.values = None

    def give_back(self, layer: Any, length: int, *, for_good: bool) -> None:
        if layer.keys is None:
            layer.keys, layer.values = (torch.cat(self._slots(ring, length), 2) for ring in (self.keys, self.values))
            if layer.is_sliding:
                layer.cumulative_length = length
        if for_good:
            self.keys = self.values = None

    def _slots(self, ring: Tensor, length: int) -> list[Tensor]:
        """Those that stock keeps, in order: of a window, all but the oldest."""
        count = min(length, getattr(self, "sliding_window", length + 1) - 1)
        first = (length - count) % self.capacity
        head = ring[:, :, first : first + count]
        return [head] if head.shape[2] == count else [head, ring[:, :, : count - head.shape[2]]]


class Stored(Deferred):
    """A ring's keys or values. Our attention stores the new token itself, and any other use does so first."""

    def __init__(self, ring: Ring, tensor: Tensor) -> None:
        self.ring, self.tensor = ring, tensor

    def compute(self) -> Tensor:
        self.ring.store()
        return self.tensor
