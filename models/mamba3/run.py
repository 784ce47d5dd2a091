"""Follows one call of `generate`, so that its cache ends up matching the sequences that it returns."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .cache import Mamba3Cache
from .turn import BeamSearch, Turn


@dataclass
class Run:
    cache: Mamba3Cache | None = None  # only if the caller can go on from it
    pad_token: Tensor | None = None
    beams: bool = False
    idles: bool = False  # With `synced_gpus`, a rank that has finished calls the model until all have.
    turn: Turn | BeamSearch | None = None

    def record(self, cache: Mamba3Cache, inputs: dict[str, Any], *, decoding: bool) -> None:
        """Sees the model's inputs before each call. Those of an idle call become padding that isn't counted."""
        if self.beams:
            self.turn = BeamSearch()
        elif self.idles:
            inputs["attention_mask"] = inputs["input_ids"].new_zeros(inputs["input_ids"].shape)
            cache.advance(-1, inputs["input_ids"].device)
        elif self.pad_token is not None:
            if not isinstance(self.turn, Turn):
                self.turn = Turn(cache, self.pad_token)
            self.turn.add(inputs, decoding=decoding)

    def end(self) -> None:
        if self.cache is not None and self.turn is not None and self.turn.is_unsettled():
            self.cache.last_turn = self.turn


current_run: ContextVar[Run | None] = ContextVar("current_run", default=None)
