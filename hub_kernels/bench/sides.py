"""Switches one model between the two sides of a comparison."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from ..integrations import disable, enable
from .model.jobs import OURS


@contextmanager
def running(model: nn.Module, side: str) -> Iterator[None]:
    """The model is stock afterwards."""
    (enable if side == OURS else disable)(model)
    try:
        yield
    finally:
        disable(model)
