"""Carries low-rank terms from PEFT's wrappers to the op, past the hooks and exchanges that lie around the experts."""

from typing import Any

from ...ops.moe import Weight
from ..during import DuringCall
from .terms import Term

UP, DOWN = 0, 1


class Handover:
    def __init__(self, experts: Any) -> None:
        self.experts = experts
        self.terms: list[Term | None] = [None, None]
        self.is_taken = False


under_way: DuringCall[Handover] = DuringCall()


def with_terms(experts: Any, up: Any, down: Any) -> tuple[Any, Any]:
    """The op's two weights, with the terms of any wrappers through which these experts are being called."""
    handover = under_way.get()
    if handover is None or handover.experts is not experts:
        return up, down
    handover.is_taken = True
    for_up, for_down = handover.terms
    return up if for_up is None else Weight(up, *for_up), down if for_down is None else Weight(down, *for_down)
