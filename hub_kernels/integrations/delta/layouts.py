"""How each kind of layer gets the operands of the delta rule from its children, which it calls in stock's order."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ssm.step_sizes import fused_step_sizes


class Projected(NamedTuple):
    qkv: Tensor  # [B, T, channels], before the convolution
    g: Tensor
    beta: Tensor
    gate: Tensor  # of the norm, in the shape in which stock code passes it


class Layout(NamedTuple):
    children: frozenset[str]
    project: Callable[[Any, Tensor], Projected]
    norm: str
    output: str


def head_sizes(layer: Any) -> tuple[int, int]:
    """Those of the keys and the values."""
    return (layer.head_dim,) * 2 if hasattr(layer, "forget_gate") else (layer.head_k_dim, layer.head_v_dim)


def split_heads(layer: Any, qkv: Tensor, heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """Views of q, k and v [B, T, heads, size]."""
    key_size, value_size = head_sizes(layer)
    keys = (qkv.shape[2] - heads * value_size) // 2
    q, k, v = qkv.split([keys, keys, heads * value_size], 2)
    return q.unflatten(2, (-1, key_size)), k.unflatten(2, (-1, key_size)), v.unflatten(2, (heads, value_size))


def _log_decay(layer: Any, a: Tensor) -> Tensor:
    if a.shape[1] == 1 and (sizes := fused_step_sizes(a[:, 0], layer.dt_bias, layer.A_log, "exp")):
        return sizes[1][:, None]
    precision = torch.promote_types(a.dtype, torch.float32)
    rate: Tensor = layer.A_log.to(precision).exp()
    return -rate * F.softplus(a.to(precision) + layer.dt_bias)


def _joined(layer: Any, hidden: Tensor) -> Tensor:
    return torch.cat([layer.q_proj(hidden), layer.k_proj(hidden), layer.v_proj(hidden)], 2)


def _qwen3_5(layer: Any, hidden: Tensor) -> Projected:
    qkv, z, b = layer.in_proj_qkv(hidden), layer.in_proj_z(hidden), layer.in_proj_b(hidden)
    return Projected(qkv, _log_decay(layer, layer.in_proj_a(hidden)), b.sigmoid(), z.reshape(-1, layer.head_v_dim))


def _qwen3_next(layer: Any, hidden: Tensor) -> Projected:
    *qkv, z, b, a = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden))
    joined = torch.cat([one.flatten(2) for one in qkv], 2)
    return Projected(joined, _log_decay(layer, a), b.sigmoid(), z.reshape(-1, layer.head_v_dim))


def _olmo(layer: Any, hidden: Tensor) -> Projected:
    qkv, beta, g = _joined(layer, hidden), layer.b_proj(hidden).sigmoid(), _log_decay(layer, layer.a_proj(hidden))
    gate = layer.g_proj(hidden).reshape(-1, layer.head_v_dim)
    return Projected(qkv, g, 2 * beta if layer.allow_neg_eigval else beta, gate)


def _kda(layer: Any, hidden: Tensor) -> Projected:
    qkv, g, beta = _joined(layer, hidden), layer.forget_gate(hidden), layer.b_proj(hidden).sigmoid()
    gate = layer.g_proj(hidden) if hasattr(layer, "g_proj") else layer.g_b_proj(layer.g_a_proj(hidden))
    return Projected(qkv, g, beta, gate.unflatten(2, (-1, layer.head_dim)))


def _layout(projections: str, project: Callable[[Any, Tensor], Projected], norm: str, output: str) -> Layout:
    return Layout(frozenset({*projections.split(), "conv1d", norm, output}), project, norm, output)


_LAYOUTS = (
    _layout("in_proj_qkv in_proj_z in_proj_b in_proj_a", _qwen3_5, "norm", "out_proj"),
    _layout("in_proj_qkvz in_proj_ba", _qwen3_next, "norm", "out_proj"),
    _layout("q_proj k_proj v_proj b_proj a_proj g_proj", _olmo, "o_norm", "o_proj"),
    _layout("q_proj k_proj v_proj b_proj forget_gate", _kda, "o_norm", "o_proj"),
)


def layout_of(module: nn.Module) -> Layout | None:
    """Names only suggest it. A probe decides."""
    return next((layout for layout in _LAYOUTS if layout.children <= module._modules.keys()), None)
