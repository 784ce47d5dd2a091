"""Runs a stock `MraSelfAttention` on the fused op."""

from typing import Any

import torch
from torch import Tensor

from ...ops import mra_attention


def attention_forward(layer: Any, hidden_states: Tensor, attention_mask: Tensor | None) -> tuple[Tensor]:
    batch, length, _ = hidden_states.shape
    heads = (layer.num_attention_heads, layer.attention_head_size)
    q, k, v = (
        linear(hidden_states).unflatten(2, heads).transpose(1, 2) for linear in (layer.query, layer.key, layer.value)
    )
    out = mra_attention(
        q,
        k,
        v,
        None if attention_mask is None else _tokens(attention_mask, batch, length).to(q.device),
        # transformers rounds the count of blocks down, to none for a model of fewer than 32 positions.
        num_blocks=max(layer.num_block, 1),
        approx_mode=layer.approx_mode,
        first_n_blocks=layer.initial_prior_first_n_blocks,
        diagonal_n_blocks=layer.initial_prior_diagonal_n_blocks,
    )
    return (out.transpose(1, 2).flatten(2),)


def prepared_mask(attention_mask: Tensor | None, inputs: Tensor) -> Tensor:
    """A bool [batch, 1, 1, length] for ids or embeddings, which `MraModel` hands to its layers as it is.

    From any other mask, or none, it would make its own, and wait for the GPU while doing so.
    """
    batch, length = inputs.shape[:2]
    if attention_mask is None:
        return torch.ones(batch, 1, 1, length, dtype=torch.bool, device=inputs.device)
    return _tokens(attention_mask, batch, length).to(inputs.device).contiguous()[:, None, None]


def _tokens(mask: Tensor, batch: int, length: int) -> Tensor:
    """Which positions are tokens, as a bool [batch, length]."""
    shape = tuple(mask.shape)
    if shape == (batch, length):
        return mask.bool()
    if shape in ((batch, 1, 1, length), (batch, 1, length)):
        keys = mask.reshape(batch, length)
    elif shape in ((batch, 1, length, length), (batch, length, length)):
        # A token sees itself, whether or not the rows of padding are masked too.
        keys = mask.diagonal(dim1=-2, dim2=-1).reshape(batch, length)
    else:
        raise ValueError(
            f"expected attention_mask of shape [{batch}, {length}] like the input, got {list(shape)}; "
            "pass the tokenizer's mask, with 1 for a token and 0 for padding"
        )
    is_additive = mask.dim() == 4 and mask.is_floating_point()
    return keys == 0 if is_additive else keys.bool()
