"""Runs a stock `MraSelfAttention` on the fused op."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops import mra_attention
from .masks import is_packed, sequences_of

_BLOCK = 32


class _Batch(NamedTuple):
    """Some of the packed sequences, padded to one length."""

    sources: Tensor  # [sequences, length]: where each token lies in the flattened input
    tokens: Tensor  # the mask
    kept: Tensor  # where the tokens lie in the flattened batch


def attention_forward(layer: Any, hidden_states: Tensor, attention_mask: Tensor | None) -> tuple[Tensor]:
    heads = (layer.num_attention_heads, layer.attention_head_size)
    q, k, v = (linear(hidden_states).unflatten(2, heads) for linear in (layer.query, layer.key, layer.value))
    if attention_mask is None:
        return (_attend(layer, q, k, v, None),)
    # Nothing but the mask goes from layer to layer, so it carries what the model has found. A copy of it doesn't.
    batches = getattr(attention_mask, "packed_batches", None) if attention_mask.dtype == torch.int32 else None
    if batches is None or attention_mask.device != q.device:
        numbers = _sequences(attention_mask, q)
        if numbers.dtype == torch.bool:
            return (_attend(layer, q, k, v, numbers),)
        batches = _batches(numbers)
    return (_attend_packed(layer, q, k, v, batches),)


def mask_for_layers(numbers: Tensor) -> Tensor:
    """Sequence numbers as [batch, 1, 1, length], which `MraModel` hands to its layers as it is."""
    mask = numbers.contiguous()[:, None, None]
    if numbers.dtype != torch.bool:
        mask.packed_batches = _batches(numbers)  # type: ignore[attr-defined]
    return mask


def _sequences(mask: Tensor, q: Tensor) -> Tensor:
    """The model hands its layers sequence numbers as [batch, 1, 1, length]. A layer called alone gets any mask."""
    batch, length = q.shape[:2]
    if mask.shape == (batch, 1, 1, length) and mask.dtype in (torch.bool, torch.int32):
        numbers = mask.reshape(batch, length).to(q.device)
        if mask.dtype == torch.bool or is_packed(numbers):
            return numbers
    return sequences_of(mask, None, q)


def _attend(layer: Any, q: Tensor, k: Tensor, v: Tensor, tokens: Tensor | None) -> Tensor:
    """[batch, length, heads, dim] -> [batch, length, heads * dim]."""
    out = mra_attention(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        tokens,
        # transformers rounds the count of blocks down, to none for a model of fewer than 32 positions.
        num_blocks=max(layer.num_block, 1),
        approx_mode=layer.approx_mode,
        first_n_blocks=layer.initial_prior_first_n_blocks,
        diagonal_n_blocks=layer.initial_prior_diagonal_n_blocks,
    )
    return out.transpose(1, 2).flatten(2)


def _attend_packed(layer: Any, q: Tensor, k: Tensor, v: Tensor, batches: list[_Batch]) -> Tensor:
    """Each sequence becomes a sample, with the blocks and the budget that it would have alone."""
    batch, length = q.shape[:2]
    rows = [x.flatten(0, 1) for x in (q, k, v)]
    places, results = [], []
    for index, tokens, kept in batches:
        results.append(_attend(layer, rows[0][index], rows[1][index], rows[2][index], tokens).flatten(0, 1)[kept])
        places.append(index.flatten()[kept])
    found = torch.cat(results)
    out = found.new_zeros(batch * length, found.shape[1]).index_copy(0, torch.cat(places), found)
    return out.unflatten(0, (batch, length))


def _batches(numbers: Tensor) -> list[_Batch]:
    """The counts of blocks in a batch are within a factor of two, so that a long sequence doesn't pad many short."""
    batch, length = numbers.shape
    names = (numbers + (length + 1) * torch.arange(batch, device=numbers.device)[:, None]).flatten()
    places = numbers.flatten().nonzero()[:, 0]
    names, order = names[places].sort(stable=True)
    places, lengths = places[order], names.unique_consecutive(return_counts=True)[1]
    starts, sizes = lengths.cumsum(0) - lengths, lengths.tolist()

    groups: dict[int, list[int]] = {}
    for sequence, size in enumerate(sizes):
        groups.setdefault(((size - 1) // _BLOCK).bit_length(), []).append(sequence)
    batches = []
    for group in groups.values():
        steps = torch.arange(max(sizes[sequence] for sequence in group), device=numbers.device)
        tokens = steps < lengths[group][:, None]
        index = places[(starts[group][:, None] + steps) % len(places)]
        batches.append(_Batch(index, tokens, tokens.flatten().nonzero()[:, 0]))
    return batches
