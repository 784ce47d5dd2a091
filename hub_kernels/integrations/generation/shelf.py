"""The captured steps that a model keeps between calls of `generate`."""

import os
from collections.abc import Hashable
from typing import Any

import torch

from .step import Step

_MOST_ENTRIES = 4
_MOST_SHARE = 1 / 64  # of the device's memory. A program may need the rest for training.


def _memory_of(device: torch.device) -> int:
    if device.type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return torch.cuda.get_device_properties(device).total_memory


class Shelf:
    """For one state of a model. A call takes its step off the shelf, so no two threads share one.

    Attributes:
        fingerprint: that of the model's `Watch`.
        refusals: why a form of call can't be replayed.
    """

    def __init__(self, fingerprint: list[Any], device: torch.device) -> None:
        self.fingerprint, self._room = fingerprint, _MOST_SHARE * _memory_of(device)
        self.refusals: dict[Hashable, str] = {}
        self._steps: dict[Hashable, tuple[Step, int]] = {}

    def take(self, form: Hashable) -> Step | None:
        return self._steps.pop(form, (None,))[0]

    def has_room_for(self, step: Step) -> bool:
        return step.twin.size() <= self._room

    def put(self, form: Hashable, step: Step) -> None:
        self._steps[form] = step, step.twin.size()
        room = self._room
        for count, (older, (_, size)) in enumerate(reversed(list(self._steps.items()))):
            room -= size
            if room < 0 or count >= _MOST_ENTRIES:
                self._steps.pop(older, None)
