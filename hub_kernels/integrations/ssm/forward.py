"""Runs a stock Mamba-2 mixer on our convolution, scan and step. Its projections and its norm are called as they are."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers.integrations.accelerate import force_accelerate_hooks

from ..compat import call_falcon_norm
from .convolution import Sequences, without_padding
from .recurrence import recur


@force_accelerate_hooks("conv1d")
def mixer_forward(
    mixer: Any, hidden_states: Tensor, cache: Any = None, attention_mask: Tensor | None = None, **kwargs: Any
) -> Tensor:
    sequences = Sequences.of(mixer, hidden_states, cache, attention_mask, kwargs)
    hidden = without_padding(hidden_states, attention_mask)
    is_falcon = hasattr(mixer, "mup_vector")
    if is_falcon:
        projected = mixer.in_proj(hidden * mixer.ssm_in_multiplier) * mixer.mup_vector
    else:
        projected = mixer.in_proj(hidden)
    gate, inputs, dt = projected.split([mixer.intermediate_size, mixer.conv_dim, mixer.num_heads], -1)

    inputs = without_padding(sequences.convolve(mixer.conv1d, inputs, mixer.activation), attention_mask)
    y = recur(mixer, inputs, dt, *sequences).flatten(2)
    del inputs  # the norm's temporaries set the peak
    y = _falcon_gate(mixer, y, gate) if is_falcon else mixer.norm(y, gate)
    out: Tensor = mixer.out_proj(y.to(hidden_states.dtype))
    return out


def _falcon_gate(mixer: Any, y: Tensor, gate: Tensor) -> Tensor:
    gated: Tensor = call_falcon_norm(mixer.norm, y, gate) if mixer.mamba_rms_norm else y * F.silu(gate)
    return gated
