"""A recurrent layer's part of a transformers cache. It stays as stock leaves it, so either can follow the other."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ...packing import require
from ..compat import count_token, states_to_record


class Memory:
    """Made for one call, before that changes the cache."""

    def __init__(self, cache: Any, index: int) -> None:
        self._cache, self._index, self._layer = cache, index, cache.layers[index]
        self._has_past = cache.has_previous_state(index, state_idx=0)
        # A cache that can roll back, as for assisted decoding, has to be handed every new state.
        self._records = self._layer.record_past
        self.in_place = self._has_past and not self._records

    def allowed(self, boundaries: Tensor) -> Tensor | None:
        """A cache that records takes no boundaries. A graph has them even if each row is one sequence."""
        if not self._records:
            return boundaries
        message = "expected one sequence a row with a cache that records its past, got packed sequences"
        require(boundaries[:, 1] == boundaries[:, -1], message)
        return None

    def conv_state(self, x: Tensor, width: int, *, packed: bool) -> Tensor | None:
        """What the convolution of x [B, C, T] is to update: the cache's own tensor for one token, or else a copy."""
        if not self._has_past:
            return x.new_zeros(*x.shape[:2], width) if packed else None
        stored: Tensor = self._layer.conv_states[0]
        return stored if self.in_place and x.shape[2] == 1 else F.pad(stored, (width - stored.shape[2], 0))

    def keep_conv_state(self, x: Tensor, updated: Tensor | None, width: int, *, packed: bool) -> None:
        """With `packed`, the state becomes `updated`, and otherwise the end of x.

        The last sequence may be shorter than the state, or have padding among its tokens.
        """
        if self.in_place and x.shape[2] == 1:
            count_token(self._cache, self._index)
            return
        self._cache.update_conv_state(x, self._index, conv_kernel_size=width)
        if packed:
            self._layer.conv_states[0].copy_(updated)

    def recurrent_state(self) -> Tensor | None:
        return self._layer.recurrent_states[0] if self._has_past else None

    def states_to_record(self) -> int:
        return states_to_record(self._cache, self._index)

    def keep_recurrent_states(self, states: list[Tensor]) -> None:
        if states[-1] is not self._layer.recurrent_states[0]:
            self._cache.update_recurrent_state(states[0] if len(states) == 1 else states, self._index)
