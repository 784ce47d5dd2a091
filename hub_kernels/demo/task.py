"""What the demo has a model do."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from rich.table import Table

Sides = Mapping[str, Callable[[], AbstractContextManager[Any]]]


class Task(Protocol):
    model: Any  # the one that is switched
    has_random_weights: bool
    sides: Sides  # each side's work is done inside its context

    def trial(self, side: str) -> Any:
        """The side's first work, which gives its answer. Kernels may be built meanwhile, so it is not timed."""

    def time(self, side: str) -> Any:
        """The times of one turn."""

    def results(self, trials: dict[str, Any], times: dict[str, list[Any]]) -> dict[str, Any]: ...

    def present(self, results: dict[str, Any]) -> tuple[Table, list[str]]:
        """The sides' table, and the notes under it."""
