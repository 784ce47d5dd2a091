"""Runs a stock Mamba-2 mixer on our convolution, scan and step. Its projections and its norm are called as they are."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN
from transformers.integrations.accelerate import force_accelerate_hooks

from ... import ops
from ..compat import call_falcon_norm, mixers_cache
from ..packing.adapter import boundaries_for
from .memory import Memory
from .recurrence import recur


@force_accelerate_hooks("conv1d")
def mixer_forward(
    mixer: Any, hidden_states: Tensor, cache: Any = None, attention_mask: Tensor | None = None, **kwargs: Any
) -> Tensor:
    cache = mixers_cache(cache, kwargs)
    memory = None if cache is None else Memory(cache, mixer.layer_idx)
    boundaries = boundaries_for(hidden_states, attention_mask, kwargs)
    if memory is not None and boundaries is not None:
        boundaries = memory.allowed(boundaries)

    hidden = _without_padding(hidden_states, attention_mask)
    is_falcon = hasattr(mixer, "mup_vector")
    if is_falcon:
        projected = mixer.in_proj(hidden * mixer.ssm_in_multiplier) * mixer.mup_vector
    else:
        projected = mixer.in_proj(hidden)
    gate, inputs, dt = projected.split([mixer.intermediate_size, mixer.conv_dim, mixer.num_heads], -1)

    # After earlier tokens, stock code lets padding age the states. We pass over it.
    skips = memory is not None and memory.in_place and boundaries is None and inputs.shape[1] > 1
    tokens = attention_mask.bool() if skips and attention_mask is not None else None
    convolved = (
        _convolve(mixer, inputs.mT, memory, boundaries)
        if tokens is None
        else _convolve_tokens(mixer, inputs.mT, memory, tokens)
    )
    inputs = _without_padding(convolved.mT, attention_mask)
    del convolved
    y = recur(mixer, inputs, dt, memory, boundaries, tokens).flatten(2)
    del inputs  # the norm's temporaries set the peak
    y = _falcon_gate(mixer, y, gate) if is_falcon else mixer.norm(y, gate)
    out: Tensor = mixer.out_proj(y.to(hidden_states.dtype))
    return out


def _falcon_gate(mixer: Any, y: Tensor, gate: Tensor) -> Tensor:
    gated: Tensor = call_falcon_norm(mixer.norm, y, gate) if mixer.mamba_rms_norm else y * F.silu(gate)
    return gated


def _without_padding(values: Tensor, mask: Tensor | None) -> Tensor:
    return values if mask is None else values * mask[..., None].to(values.dtype)


def _convolve(mixer: Any, x: Tensor, memory: Memory | None, boundaries: Tensor | None) -> Tensor:
    weight, fused = mixer.conv1d.weight.squeeze(1), mixer.activation in ("silu", "swish")
    state = None if memory is None else memory.conv_state(x, weight.shape[1], packed=boundaries is not None)
    y = ops.causal_conv1d(
        x, weight, mixer.conv1d.bias, activation="silu" if fused else None, state=state, cu_seqlens=boundaries
    )
    if memory is not None:
        memory.keep_conv_state(x, state, weight.shape[1], packed=boundaries is not None)
    return y if fused else ACT2FN[mixer.activation](y)


def _convolve_tokens(mixer: Any, x: Tensor, memory: Any, tokens: Tensor) -> Tensor:
    """As if the positions that are not `tokens` weren't there. They go before the state, where nothing sees them."""
    width = mixer.conv1d.weight.shape[-1]
    order = F.pad(tokens, (width, 0), value=True).argsort(dim=1, stable=True)[:, None].expand(-1, x.shape[1], -1)
    ordered = torch.cat([memory.conv_state(x, width, packed=False).to(x.dtype), x], 2).gather(2, order)
    memory.keep_conv_state(x, ordered[..., -width:], width, packed=True)
    y = _convolve(mixer, ordered, None, None)
    return torch.empty_like(y).scatter(2, order, y)[..., width:].mT.contiguous().mT
