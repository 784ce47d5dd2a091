"""Keeps the padding that `generate` feeds to a finished row out of that row's recurrent states.

As with attention, the next call's mask says whether the padding counts. A state can't drop tokens, so the cache carries
a copy of each such row's states from before its padding, until that call.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

_ATTRIBUTE = "_ended_rows"


class _Copy(NamedTuple):
    rows: Tensor
    steps: int  # how many the loop had made
    states: list[Tensor]


def _states_of(cache: Any) -> list[Tensor]:
    layers = [layer for layer in getattr(cache, "layers", ()) if hasattr(layer, "recurrent_states")]
    tables = [table for layer in layers for table in (layer.conv_states, layer.recurrent_states)]
    return [state for table in tables for state in table.values() if state is not None]


class EndedRows:
    """Follows one call of `generate`. `padding` is the token that it feeds to a finished row."""

    def __init__(self, cache: Any, padding: int) -> None:
        self._cache, self._padding, self._steps = cache, padding, 0
        self._copies: list[_Copy] = []
        self._has_ended: Any = False
        self._just_ended: Tensor | None = None
        self._states: list[Tensor] = []

    @staticmethod
    def concern(cache: Any) -> bool:
        layers = getattr(cache, "layers", ())
        return any(hasattr(layer, "recurrent_states") and not layer.record_past for layer in layers)

    def note(self, tokens: Tensor, is_done: Tensor) -> None:
        """After each choice of tokens, which the model has yet to see. A last token may itself look like padding."""
        self._steps += 1
        ended = is_done & ~torch.as_tensor(self._has_ended, device=is_done.device)
        wanted = ended & (tokens == self._padding)
        (rows,) = (wanted if self._just_ended is None else wanted | self._just_ended).nonzero(as_tuple=True)
        self._has_ended, self._just_ended = is_done | self._has_ended, ended
        if len(rows) and not self._has_ended.all():
            states = [state[rows.to(state.device)] for state in _states_of(self._cache)]
            self._copies.append(_Copy(rows, self._steps, states))

    def leave_with_cache(self) -> None:
        if self._copies:
            self._states = _states_of(self._cache)
            setattr(self._cache, _ATTRIBUTE, self)
            del self._cache

    def _restore(self, cache: Any, past_mask: Tensor) -> None:
        states = _states_of(cache)
        if list(map(id, states)) != list(map(id, self._states)):  # Its rows have been reordered.
            return
        for rows, steps, copies in reversed(self._copies):
            if (count := self._steps - steps) <= past_mask.shape[1]:
                is_hidden = ~past_mask[rows.to(past_mask.device), -count:].bool().any(1)
                for state, copy in zip(states, copies, strict=True):
                    chosen = is_hidden.to(state.device)
                    state[rows.to(state.device)[chosen]] = copy[chosen]


def settle(cache: Any, mask: Any, inputs: Tensor) -> None:
    """At the entrance of a decoder. A mask that covers the past too may hide a finished row's padding."""
    if (ended := getattr(cache, _ATTRIBUTE, None)) is not None:
        delattr(cache, _ATTRIBUTE)
        if isinstance(mask, Tensor) and mask.ndim == 2 and len(mask) == len(inputs) and cache.has_previous_state():
            with torch.no_grad():
                ended._restore(cache, mask[:, : mask.shape[1] - inputs.shape[1]])
