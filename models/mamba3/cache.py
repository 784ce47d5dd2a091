"""What Mamba-3 carries from one call to the next. Its size doesn't depend on the number of tokens."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from hub_kernels.integrations.compat import cache_name
from hub_kernels.ops import MimoState, mimo_state

from .config import Mamba3Config
from .turn import BeamSearch, Turn

CACHE_NAME = cache_name()


def _is_frozen(tensor: Tensor) -> bool:
    """What was made under `torch.inference_mode` can be neither updated nor saved for a backward pass outside it."""
    return not torch.compiler.is_compiling() and tensor.is_inference() and not torch.is_inference_mode_enabled()


class Mamba3CacheLayer:
    """The state of one mixer, or None before its first token. It stays in place unless autograd follows it."""

    def __init__(self) -> None:
        self.state: MimoState | None = None

    def thaw(self) -> None:
        if self.state is not None and _is_frozen(self.state.state):
            self.state = MimoState(*(part.clone() for part in self.state))

    def is_writable(self) -> bool:
        return self.state is not None and not any(part.requires_grad for part in self.state)

    def store(self, state: MimoState) -> None:
        if self.state is None or torch.is_grad_enabled() or not self.is_writable():
            self.state = state
        else:
            torch._foreach_copy_(list(self.state), list(state))

    def select(self, rows: Tensor) -> None:
        self.thaw()
        if self.state is None:
            return
        chosen = MimoState(*(part[rows.to(part.device)] for part in self.state))
        if len(chosen.state) == len(self.state.state) and self.is_writable():
            with torch.no_grad():
                self.store(chosen)
        else:
            self.state = chosen

    def reset(self) -> None:
        self.thaw()
        if self.state is not None and self.is_writable():
            torch._foreach_zero_(list(self.state))
        else:
            self.state = None


class Mamba3Cache(Cache):
    """The states of all layers. They are allocated at the first call of the model.

    With `compileable`, `generate` compiles its decoding step on a GPU, as it does for a `StaticCache`.
    """

    layers: list[Any]
    last_turn: Turn | BeamSearch | None = None  # what the next call has to settle

    def __init__(self, config: Mamba3Config, *, compileable: bool = False) -> None:
        layers: list[Any] = [Mamba3CacheLayer() for _ in range(config.num_hidden_layers)]
        super().__init__(layers=layers)
        self.config, self.compileable = config, compileable
        # On the device, so that a compiled or captured step counts too.
        self.length: Tensor | None = None
        # A `Mamba3Decoder` puts its step here: from tokens to logits, or to None if it can't take them.
        self.replay: Callable[[Any, Tensor], Tensor | None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A captured step writes to the tensors of the original, so a copy goes without."""
        return self.__dict__ | {"replay": None}

    @torch.inference_mode(False)
    def allocate(self, batch_size: int, devices: Sequence[torch.device]) -> None:
        """Makes the states ahead of the first call, each on its layer's device, as a graph needs them."""
        config = self.config
        sizes = (batch_size, config.num_heads, config.head_dim, config.state_size)
        for layer, device in zip(self.layers, devices, strict=True):
            layer.state = mimo_state(*sizes, rank=config.rank, angles=config.num_angles, device=device)
        self.length = torch.zeros((), dtype=torch.int64, device=devices[-1])
        if self.compileable:  # torch.compile makes no CUDA graph of a function that writes to inputs that may move.
            for tensor in (self.length, *(part for layer in self.layers for part in layer.state)):
                torch._dynamo.mark_static_address(tensor, guard=False)

    def advance(self, count: int, device: torch.device) -> None:
        if self.length is None:
            self.length = torch.zeros((), dtype=torch.int64, device=device)
        elif _is_frozen(self.length):
            self.length = self.length.clone()
        self.length.add_(count)

    def settle(self, backbone: nn.Module, attention_mask: Tensor | None, new_tokens: int) -> None:
        """Before the first call after a `generate`, with that call's mask."""
        if self.last_turn is not None:
            self.last_turn.settle(self, backbone, None if attention_mask is None else attention_mask[:, :-new_tokens])

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The positions seen so far, padding included."""
        return 0 if self.length is None else int(self.length)

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        return self.get_seq_length() > 0

    def reset(self) -> None:
        """Forgets all tokens, and keeps the memory and so the batch size."""
        super().reset()
        self.last_turn = None
        if self.length is not None:
            self.length = torch.zeros_like(self.length) if _is_frozen(self.length) else self.length.zero_()

    def batch_select_indices(self, indices: Tensor) -> None:
        for holder in self.layers if self.last_turn is None else (*self.layers, self.last_turn):
            holder.select(torch.as_tensor(indices))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.batch_size >= 0:
            self.batch_select_indices(torch.arange(self.batch_size).repeat_interleave(repeats))

    def crop(self, tokens_to_remove: int) -> None:
        raise NotImplementedError("a recurrent state can't go back; keep a copy.deepcopy of the cache to return to")

    @property
    def batch_size(self) -> int:
        state = self.layers[0].state
        return -1 if state is None else state.state.shape[0]

    @property
    def is_compileable(self) -> bool:
        return self.compileable

    @property
    def suits_replay(self) -> bool:
        """Whether `generate` may capture a step of its own."""
        return self.replay is None and self.last_turn is None and all(layer.is_writable() for layer in self.layers)

    @property
    def is_croppable(self) -> bool:
        return False

    @property
    def is_initialized(self) -> bool:
        return self.layers[0].state is not None
