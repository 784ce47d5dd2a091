"""Checks that a layer's stock code, with the layer's own settings, computes the layer that `forward.py` computes."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..block_probes import small_copy, values, verdict
from ..plans import Forward
from ..ssm.stand_ins import WIDTH, Called, convolved, small_conv, trained_and_decoded
from .forward import finish
from .layouts import Layout, split_heads

_HEADS, _KEY_SIZE = 4, 5


def why_not(layer: nn.Module, kind: type, layout: Layout) -> str:
    return verdict(kind, [layer], partial(_results, layer, layout))


def _results(layer: Any, layout: Layout, stock: Forward) -> tuple[Tensor, Tensor]:
    small = _small(layer, layout)
    hidden, mask, results = trained_and_decoded(stock, small)
    return results, torch.cat([_formula(small, layout, hidden * mask)] * 2, 1)


def _small(layer: Any, layout: Layout) -> Any:
    """It gets the sizes and the children that the layer has, among those of all layouts."""
    key_heads, value_size = (_HEADS, _KEY_SIZE) if hasattr(layer, "forget_gate") else (_HEADS // 2, 3)
    keys, inner = key_heads * _KEY_SIZE, _HEADS * value_size
    outputs = {"q_proj": keys, "k_proj": keys, "in_proj_qkv": 2 * keys + inner, "in_proj_qkvz": 2 * (keys + inner)}
    outputs |= dict.fromkeys(("v_proj", "g_proj", "g_b_proj", "in_proj_z"), inner)
    outputs |= dict.fromkeys(("a_proj", "b_proj", "in_proj_a", "in_proj_b"), _HEADS)
    outputs |= {"in_proj_ba": 2 * _HEADS, "g_a_proj": WIDTH}
    decays = Called(WIDTH, keys)
    parts: dict[str, Any] = {name: Called(WIDTH, size) for name, size in outputs.items()}
    parts |= {
        "conv1d": small_conv(2 * keys + inner, layer.conv1d.weight.shape[-1]),
        "forget_gate": lambda hidden: -decays(hidden).sigmoid().unflatten(2, (_HEADS, _KEY_SIZE)),
        "A_log": values(_HEADS, scale=0.5) - 1,
        "dt_bias": values(_HEADS) - 1,
        layout.norm: Called(value_size, value_size),
        layout.output: Called(inner, WIDTH),
    }
    parts |= {"num_k_heads": key_heads, "num_v_heads": _HEADS, "num_heads": _HEADS, "layer_idx": 0}
    parts |= {"head_k_dim": _KEY_SIZE, "head_v_dim": value_size, "head_dim": _KEY_SIZE, "hidden_size": WIDTH}
    parts |= {"key_dim": keys, "value_dim": inner, "qkv_dim": keys, "conv_dim": 2 * keys + inner}
    return small_copy(layer, **{name: part for name, part in parts.items() if hasattr(layer, name)})


def _formula(layer: Any, layout: Layout, hidden: Tensor) -> Tensor:
    qkv, g, beta, gate = layout.project(layer, hidden)
    *keys, v = split_heads(layer, convolved(layer.conv1d, qkv, layer.activation), _HEADS)
    keys = [F.rms_norm(one, (_KEY_SIZE,), eps=1e-6 / _KEY_SIZE) / _KEY_SIZE**0.5 for one in keys]
    q, k = (one.repeat_interleave(_HEADS // one.shape[2], 2)[..., None] for one in keys)
    decay = g.exp().view(*beta.shape, -1, 1)
    state, outputs = hidden.new_zeros(()), []
    for token in range(hidden.shape[1]):
        state = decay[:, token] * state
        error = v[:, token] - (k[:, token] * state).sum(2)
        state = state + k[:, token] * (beta[:, token, :, None] * error)[:, :, None]
        outputs.append((q[:, token] * state).sum(2) / _KEY_SIZE**0.5)
    return finish(layer, layout, torch.stack(outputs, 1), gate)
