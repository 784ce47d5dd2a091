"""The convolution of a recurrent layer, and what one call of such a layer has to know about its tokens."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from ... import ops
from ..compat import mixers_cache
from ..packing.adapter import boundaries_for
from .memory import Memory

MOST_TAPS = 8  # that the kernels take


class Sequences(NamedTuple):
    """Where the sequences of a call begin."""

    memory: Memory | None  # what each row's first one goes on from
    boundaries: Tensor | None  # those of packed sequences
    counted: Tensor | None  # [B, T], False for padding that has to leave the states as they are

    @classmethod
    def of(cls, layer: Any, hidden: Tensor, cache: Any, mask: Tensor | None, keywords: dict[str, Any]) -> "Sequences":
        cache, boundaries = mixers_cache(cache, keywords), boundaries_for(hidden, mask, keywords)
        if cache is None:
            return cls(None, boundaries, None)
        memory = Memory(cache, layer.layer_idx)
        if boundaries is not None:
            boundaries = memory.allowed(boundaries)
        # After earlier tokens, stock code lets padding age the states. We pass over it.
        skips = memory.in_place and boundaries is None and hidden.shape[1] > 1
        return cls(memory, boundaries, mask.bool() if skips and mask is not None else None)

    def convolve(self, conv: Any, x: Tensor, activation: str | None) -> Tensor:
        """Runs a depthwise `nn.Conv1d` on x [B, T, C], and updates the cache."""
        if self.counted is None:
            return _convolve(conv, x.mT, activation, self.memory, self.boundaries).mT
        return _convolve_tokens(conv, x.mT, activation, self.memory, self.counted).mT.contiguous()


def without_padding(values: Tensor, mask: Tensor | None) -> Tensor:
    return values if mask is None else values * mask[..., None].to(values.dtype)


def activated_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, **options: Any
) -> Tensor:
    """`ops.causal_conv1d` with any of transformers' activations."""
    if activation in (None, "silu", "swish"):
        return ops.causal_conv1d(x, weight, bias, activation=activation, **options)
    y: Tensor = ACT2FN[activation](ops.causal_conv1d(x, weight, bias, **options))
    return y


def _convolve(conv: Any, x: Tensor, activation: str | None, memory: Memory | None, boundaries: Tensor | None) -> Tensor:
    weight = conv.weight.squeeze(1)
    state = None if memory is None else memory.conv_state(x, weight.shape[1], packed=boundaries is not None)
    y = activated_convolution(x, weight, conv.bias, activation, state=state, cu_seqlens=boundaries)
    if memory is not None:
        memory.keep_conv_state(x, state, weight.shape[1], packed=boundaries is not None)
    return y


def _convolve_tokens(conv: Any, x: Tensor, activation: str | None, memory: Any, tokens: Tensor) -> Tensor:
    """As if the positions that are not `tokens` weren't there. They go before the state, where nothing sees them."""
    width = conv.weight.shape[-1]
    order = F.pad(tokens, (width, 0), value=True).argsort(dim=1, stable=True)[:, None].expand(-1, x.shape[1], -1)
    ordered = torch.cat([memory.conv_state(x, width, packed=False).to(x.dtype), x], 2).gather(2, order)
    memory.keep_conv_state(x, ordered[..., -width:], width, packed=True)
    y = _convolve(conv, ordered, activation, None, None)
    return torch.empty_like(y).scatter(2, order, y)[..., width:]
