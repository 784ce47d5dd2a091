"""The ops in plain PyTorch, for any device and dtype. The public functions have checked the arguments."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .gates import Activation, apply_gate


def transpose_experts(weight: Tensor) -> Tensor:
    return weight.mT.clone(memory_format=torch.contiguous_format)


def moe_experts(
    hidden: Tensor,
    up_proj: Tensor,
    down_proj: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    activation: Activation = "silu",
    gated: bool = True,
    interleaved: bool = False,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    (tokens, top_k), experts, width = top_k_index.shape, up_proj.shape[0], hidden.shape[1]
    ids = top_k_index.flatten().long()
    chosen = (ids >= 0) & (ids < experts)
    # A skipped slot sends zeros through the first expert, and its result is dropped.
    layout = _Blocks if _needs_static_shapes(hidden) and tokens * top_k > 0 else _Groups
    groups = layout(torch.where(chosen, ids, 0), experts)
    slots = torch.where(chosen[:, None], hidden[:, None].expand(-1, top_k, -1).reshape(-1, width), 0)

    rows = slots.new_zeros(groups.rows, width).index_copy(0, groups.slot_row, slots)
    rows = apply_gate(groups.linear(rows, up_proj, up_bias), activation, gated, interleaved)
    slots = groups.linear(rows, down_proj, down_bias).index_select(0, groups.slot_row)

    scores = torch.where(chosen, top_k_weights.flatten(), 0).to(torch.promote_types(hidden.dtype, torch.float32))
    weighted = torch.where(chosen[:, None], slots, 0) * scores[:, None]
    return weighted.view(tokens, top_k, width).sum(1).to(hidden.dtype)


def _needs_static_shapes(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor):
        return True
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _sort(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Each slot's place in expert order, and each expert's count."""
    order = ids.argsort(stable=True)
    place = torch.empty_like(order).scatter(0, order, torch.arange(ids.shape[0], device=ids.device))
    return place, ids.new_zeros(experts).scatter_add(0, ids, torch.ones_like(ids))


class _Groups:
    """One product an expert. The counts are read on the host."""

    def __init__(self, ids: Tensor, experts: int) -> None:
        self.slot_row, counts = _sort(ids, experts)
        self.rows = ids.shape[0]
        self.counts: list[int] = counts.tolist()

    def linear(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        biases = [None] * len(weight) if bias is None else bias.unbind()
        layers = zip(rows.split(self.counts), weight.unbind(), biases, strict=True)
        # The first expert always runs, so that even an empty batch has gradients.
        return torch.cat([F.linear(*layer) for expert, layer in enumerate(layers) if len(layer[0]) or expert == 0])


class _Blocks:
    """One batched product over equal blocks of rows, each with a copy of its expert. No shape depends on the ids."""

    def __init__(self, ids: Tensor, experts: int) -> None:
        place, counts = _sort(ids, experts)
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
