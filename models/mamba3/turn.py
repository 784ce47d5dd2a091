"""What a cache remembers of the `generate` that filled it, until its next use.

`generate` feeds padding to the rows that have ended. Whether that counts is up to the next call's mask, as it is with
attention. A state can't drop tokens, so if the mask hides some, the turn is fed again from the state before it.
"""

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hub_kernels.ops import MimoState
from hub_kernels.packing import may_have

if TYPE_CHECKING:
    from .cache import Mamba3Cache

_PER_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", "position_ids")


class Turn:
    """The states before one `generate`, or None for an empty cache, and all that it then fed to the model."""

    def __init__(self, cache: "Mamba3Cache", pad_token: Tensor) -> None:
        self.pad_token, self.length = pad_token, cache.get_seq_length()
        self.states = [_copy(layer.state) for layer in cache.layers] if self.length else None
        self.prompts: list[dict[str, Tensor]] = []
        self.tokens: list[Tensor] = []

    def add(self, inputs: dict[str, Any], *, decoding: bool) -> None:
        if decoding:
            self.tokens.append(inputs["input_ids"])
        else:
            self.prompts.append({name: inputs[name].clone() for name in _PER_TOKEN if inputs.get(name) is not None})

    def is_unsettled(self) -> bool:
        """Whether it has generated padding. Asked once, at its end."""
        if not self.tokens:
            return False
        self.tokens = [tokens := torch.cat(self.tokens, 1)]
        return bool((tokens == self.pad_token.to(tokens.device)).any())

    def select(self, rows: Tensor) -> None:
        def chosen(tensor: Tensor) -> Tensor:
            return tensor.expand(len(self.tokens[0]), *tensor.shape[1:])[rows.to(tensor.device)]

        if self.states is not None:
            self.states = [MimoState(*map(chosen, state)) for state in self.states]
        self.prompts = [{name: chosen(tensor) for name, tensor in prompt.items()} for prompt in self.prompts]
        self.tokens = [chosen(self.tokens[0])]

    def settle(self, cache: "Mamba3Cache", backbone: nn.Module, past_mask: Tensor | None) -> None:
        """Makes the cache agree with a mask that ends where the cache does."""
        cache.last_turn = None
        if past_mask is None:
            return
        (tokens,) = self.tokens
        mask = F.pad(past_mask != 0, (tokens.shape[1], 0), value=True)[:, -tokens.shape[1] :]
        if not may_have(~mask):
            return
        with torch.no_grad():
            cache.reset()
            for layer, state in zip(cache.layers, self.states or (), strict=False):
                layer.store(state)
            cache.advance(self.length, tokens.device)
            for inputs in (*self.prompts, {"input_ids": tokens, "attention_mask": mask}):
                backbone(**inputs, cache=cache)


class BeamSearch:
    """It leaves the states of the beams that were still running, which are not those that it returns."""

    def is_unsettled(self) -> bool:
        return True

    def select(self, rows: Tensor) -> None:
        """No row is of any use."""

    def settle(self, cache: "Mamba3Cache", backbone: nn.Module, past_mask: Tensor | None) -> None:
        raise ValueError(
            "expected a cache that matches the generated sequences, got one that beam search has left with other "
            "beams; reset() it, and pass the whole sequences"
        )


def _copy(state: MimoState) -> MimoState:
    return MimoState(*(part.detach().clone() for part in state))
