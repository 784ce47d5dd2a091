"""Switches one model between the two sides of a comparison."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from ..integrations import disable, enable
from .model.jobs import OURS


@contextmanager
def running(model: nn.Module, side: str) -> Iterator[None]:
    """The model is stock afterwards."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "enable switched no layer")  # The results say so, and only once.
        (enable if side == OURS else disable)(model)
    try:
        yield
    finally:
        disable(model)
