"""Checks that a mixer's stock code, with the mixer's own settings, computes the layer that `forward.py` computes."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.cache_utils import Cache, LinearAttentionLayer

from ..block_probes import small_copy, values, verdict
from ..plans import Forward

_WIDTH, _HEADS, _HEAD_WIDTH, _GROUPS, _STATES = 8, 4, 3, 2, 5
_INNER = _HEADS * _HEAD_WIDTH
_CHANNELS = _INNER + 2 * _GROUPS * _STATES
_SIZES = {"hidden_size": _WIDTH, "intermediate_size": _INNER, "conv_dim": _CHANNELS, "num_heads": _HEADS}
_SIZES |= {"head_dim": _HEAD_WIDTH, "n_groups": _GROUPS, "ssm_state_size": _STATES, "chunk_size": 4, "layer_idx": 0}
_PIECES = (6, 1, 3)  # a prompt, a decoded token, and more after them


class _Called:
    """In place of a child that our code calls as it is. Stock code also reads these names, for a fused path."""

    weight = bias = variance_epsilon = None

    def __init__(self, inputs: int, outputs: int) -> None:
        self._matrix = values(inputs, outputs, scale=inputs**-0.5)

    def __call__(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        return (x if gate is None else x * gate.cos().view(x.shape)) @ self._matrix


def why_not(mixer: nn.Module, kind: type) -> str:
    return verdict(kind, [mixer], partial(_results, mixer))


def _results(mixer: Any, stock: Forward) -> tuple[Tensor, Tensor]:
    """The second row is large, to reach any limit, and the third starts with padding."""
    small, hidden = _small(mixer), values(3, sum(_PIECES), _WIDTH)
    hidden[1] *= 8
    mask = torch.ones(hidden.shape[:2], dtype=torch.long, device="cpu")
    mask[2, :2] = 0
    small.training = True
    trained = stock(small, hidden, None, mask)
    small.training = False
    cache, (prompt, *rest) = Cache(layers=[LinearAttentionLayer()]), hidden.split(_PIECES, 1)
    decoded = [stock(small, prompt, cache, mask[:, : _PIECES[0]]), *(stock(small, one, cache, None) for one in rest)]
    ours = [_formula(small, hidden, mask[..., None], decoded=token) for token in (None, _PIECES[0])]
    return torch.cat([trained, *decoded], 1), torch.cat(ours, 1)


def _small(mixer: Any) -> Any:
    projected, taps = _INNER + _CHANNELS + _HEADS, mixer.conv_kernel_size
    conv = {"weight": values(_CHANNELS, 1, taps, scale=0.5), "bias": values(_CHANNELS), "kernel_size": (taps,)}
    parts = {
        "in_proj": _Called(_WIDTH, projected),
        "conv1d": SimpleNamespace(groups=_CHANNELS, **conv),
        "act": ACT2FN[mixer.activation],
        "A_log": values(_HEADS, scale=0.5) - 1,
        "dt_bias": values(_HEADS) - 1,
        "D": values(_HEADS),
        "norm": _Called(_INNER, _INNER),
        "out_proj": _Called(_INNER, _WIDTH),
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
    padded = F.pad(inputs.mT, (mixer.conv_kernel_size - 1, 0))
    inputs = mixer.act(F.conv1d(padded, mixer.conv1d.weight, mixer.conv1d.bias, groups=_CHANNELS)).mT * mask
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
