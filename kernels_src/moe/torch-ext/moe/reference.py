"""The ops in plain PyTorch, for any device and dtype. The public functions have checked the arguments."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._runtime import read_values
from ._runtime.formats import PackedWeight, is_packed, unpacked
from ._runtime.gates import Activation, apply_gate
from .weight import Weight, parts_of

_Plain = tuple[Tensor, Tensor | None, Tensor | None, float]  # a Weight whose data is not packed


def transpose_experts(weight: Tensor) -> Tensor:
    return weight.mT.clone(memory_format=torch.contiguous_format)


def moe_experts(
    hidden: Tensor,
    up_proj: Tensor | PackedWeight | Weight,
    down_proj: Tensor | PackedWeight | Weight,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    activation: Activation = "silu",
    gated: bool = True,
    interleaved: bool = False,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    top_k, width = top_k_index.shape[1], hidden.shape[1]
    up, down = _plain(up_proj, hidden.dtype), _plain(down_proj, hidden.dtype)
    routed = _Routed(top_k_index.flatten(), up[0].shape[0])
    rows = routed.spread(hidden[:, None].expand(-1, top_k, -1).reshape(-1, width))
    rows = apply_gate(routed.linear(rows, up, up_bias), activation, gated, interleaved)
    slots = routed.collect(routed.linear(rows, down, down_bias))
    return combine(slots, torch.where(routed.chosen.view(top_k_index.shape), top_k_weights, 0))


def project(slots: Tensor, ids: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """Each slot through the expert that its id names: [slots, in] -> [slots, out]."""
    plain = _plain(weight, slots.dtype)
    routed = _Routed(ids, plain[0].shape[0])
    return routed.collect(routed.linear(routed.spread(slots), plain, bias))


def _plain(weight: Any, dtype: torch.dtype) -> _Plain:
    data, a, b, scale = parts_of(weight)
    return unpacked(data, dtype) if is_packed(data) else data, a, b, scale


def combine(slots: Tensor, scores: Tensor) -> Tensor:
    """[tokens * top_k, width], [tokens, top_k] -> [tokens, width]"""
    scores = scores.to(torch.promote_types(slots.dtype, torch.float32))
    return (slots.view(*scores.shape, slots.shape[1]) * scores[..., None]).sum(1).to(slots.dtype)


class _Routed:
    """Slots as rows in the order of their experts. A skipped slot sends zeros through the first, and gets zeros."""

    def __init__(self, ids: Tensor, experts: int) -> None:
        ids = ids.long()
        self.chosen = ((ids >= 0) & (ids < experts))[:, None]
        ids = torch.where(self.chosen[:, 0], ids, 0)
        order = ids.argsort(stable=True)
        place = torch.empty_like(order).scatter(0, order, torch.arange(ids.shape[0], device=ids.device))
        counts = ids.new_zeros(experts).scatter_add(0, ids, torch.ones_like(ids))
        known = read_values(counts) if ids.shape[0] > 0 else [0] * experts
        self.layout = _Blocks(ids, place, counts) if known is None else _Groups(place, known)

    def spread(self, slots: Tensor) -> Tensor:
        rows = slots.new_zeros(self.layout.rows, slots.shape[1])
        return rows.index_copy(0, self.layout.slot_row, torch.where(self.chosen, slots, 0))

    def linear(self, rows: Tensor, weight: _Plain, bias: Tensor | None) -> Tensor:
        data, a, b, scale = weight
        out = self.layout.linear(rows, data, bias)
        if a is None or b is None:
            return out
        return out + self.layout.linear(
            scale * self.layout.linear(rows, a.to(data.dtype), None), b.to(data.dtype), None
        )

    def collect(self, rows: Tensor) -> Tensor:
        return torch.where(self.chosen, rows.index_select(0, self.layout.slot_row), 0)


class _Groups:
    """One product an expert, for counts that can be read on the host."""

    def __init__(self, place: Tensor, counts: list[int]) -> None:
        self.slot_row, self.rows, self.counts = place, place.shape[0], counts

    def linear(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        biases = [None] * len(weight) if bias is None else bias.unbind()
        layers = zip(rows.split(self.counts), weight.unbind(), biases, strict=True)
        # The first expert always runs, so that even an empty batch has gradients.
        return torch.cat([F.linear(*layer) for expert, layer in enumerate(layers) if len(layer[0]) or expert == 0])


class _Blocks:
    """One batched product over equal blocks of rows, each with a copy of its expert. No shape depends on the ids."""

    def __init__(self, ids: Tensor, place: Tensor, counts: Tensor) -> None:
        experts = counts.shape[0]
        self.size = (ids.shape[0] + experts - 1) // experts
        most_blocks = min(ids.shape[0], 2 * experts)  # torch 2.11 can't trace `sym_min` of two plain numbers
        blocks = (counts + self.size - 1) // self.size
        block_ends = blocks.cumsum(0)
        padding_before = (block_ends - blocks) * self.size - (counts.cumsum(0) - counts)
        self.slot_row = place + padding_before[ids]
        self.rows = most_blocks * self.size
        block = torch.arange(most_blocks, device=ids.device)
        self.block_expert = torch.bucketize(block, block_ends, right=True).clamp(max=experts - 1)

    def linear(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        out = rows.reshape(-1, self.size, rows.shape[1]) @ weight[self.block_expert].mT
        return (out if bias is None else out + bias[self.block_expert, None]).flatten(0, 1)
