"""Checks that a mixer's stock code, with the mixer's own settings, computes the layer that `forward.py` computes."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from ..block_probes import small_copy, values, verdict
from ..plans import Forward
from .stand_ins import PIECES, WIDTH, Called, convolved, small_conv, trained_and_decoded

_HEADS, _HEAD_WIDTH, _GROUPS, _STATES = 4, 3, 2, 5
_INNER = _HEADS * _HEAD_WIDTH
_CHANNELS = _INNER + 2 * _GROUPS * _STATES
_SIZES = {"hidden_size": WIDTH, "intermediate_size": _INNER, "conv_dim": _CHANNELS, "num_heads": _HEADS}
_SIZES |= {"head_dim": _HEAD_WIDTH, "n_groups": _GROUPS, "ssm_state_size": _STATES, "chunk_size": 4, "layer_idx": 0}


def why_not(mixer: nn.Module, kind: type) -> str:
    return verdict(kind, [mixer], partial(_results, mixer))


def _results(mixer: Any, stock: Forward) -> tuple[Tensor, Tensor]:
    small = _small(mixer)
    hidden, mask, results = trained_and_decoded(stock, small)
    return results, torch.cat([_formula(small, hidden, mask, decoded=token) for token in (None, PIECES[0])], 1)


def _small(mixer: Any) -> Any:
    projected = _INNER + _CHANNELS + _HEADS
    parts = {
        "in_proj": Called(WIDTH, projected),
        "conv1d": small_conv(_CHANNELS, mixer.conv_kernel_size),
        "act": ACT2FN[mixer.activation],
        "A_log": values(_HEADS, scale=0.5) - 1,
        "dt_bias": values(_HEADS) - 1,
        "D": values(_HEADS),
        "norm": Called(_INNER, _INNER),
        "out_proj": Called(_INNER, WIDTH),
    }
    multipliers = {"mup_vector": 1 + values(projected, scale=0.2)} if hasattr(mixer, "mup_vector") else {}
    return small_copy(mixer, **_SIZES, **parts, **multipliers)


def _formula(mixer: Any, hidden: Tensor, mask: Tensor, decoded: int | None) -> Tensor:
    """The step of the token `decoded` has no limits."""
    is_falcon, hidden = hasattr(mixer, "mup_vector"), hidden * mask
    projected = (
        mixer.in_proj(hidden * mixer.ssm_in_multiplier) * mixer.mup_vector if is_falcon else mixer.in_proj(hidden)
    )
    gate, inputs, dt = projected.split([_INNER, _CHANNELS, _HEADS], -1)
    inputs = convolved(mixer.conv1d, inputs, mixer.activation) * mask
    x = inputs[..., :_INNER].unflatten(2, (_HEADS, _HEAD_WIDTH))
    b, c = inputs[..., _INNER:].unflatten(2, (2, _GROUPS, 1, _STATES)).repeat_interleave(_HEADS // _GROUPS, 3).unbind(2)
    state, outputs = hidden.new_zeros(()), []
    for token, step in enumerate(F.softplus(dt + mixer.dt_bias).unbind(1)):
        step = (step if token == decoded else step.clamp(*mixer.time_step_limit))[..., None, None]
        state = state * (-step * mixer.A_log.exp()[:, None, None]).exp() + step * x[:, token, ..., None] * b[:, token]
        outputs.append((state * c[:, token]).sum(-1))
    y = (torch.stack(outputs, 1) + x * mixer.D[:, None]).flatten(2)
    out: Tensor = mixer.out_proj(y * F.silu(gate) if is_falcon and not mixer.mamba_rms_norm else mixer.norm(y, gate))
    return out
