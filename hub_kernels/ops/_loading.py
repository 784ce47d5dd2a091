"""Loads the kernels that a model needs all at once, so that their builds run side by side."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from types import ModuleType

import torch

from ..errors import KernelError

# Gives the names of the kernels that the running model has plans for.
expected_kernels: ContextVar[Callable[[], Iterable[str]] | None] = ContextVar("expected_kernels", default=None)
_tried: set[tuple[str, torch.device]] = set()


def load(name: str, device: torch.device) -> ModuleType:
    """The first op of a model shows the device, which its weights and inputs may not: they can be offloaded."""
    from ..build.jobs import side_by_side
    from ..loader import get_kernel

    def attempt(one: str) -> None:
        with suppress(Exception):  # The kernel's own first op meets it again, and reports it.
            get_kernel(one, device=device)
        _tried.add((one, device))

    expected = expected_kernels.get()
    names = [one for one in (expected() if expected else ()) if (one, device) not in _tried]
    if name in names and len(names) > 1:
        with suppress(KernelError, OSError):  # Then each is loaded at its first op.
            side_by_side(partial(attempt, one) for one in names)
    _tried.add((name, device))
    return get_kernel(name, device=device)
