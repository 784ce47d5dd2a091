"""Runs a stock layer on our convolution and delta rule. Its projections and its norm are called as they are."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.accelerate import force_accelerate_hooks

from ... import ops
from ..ssm.convolution import Sequences, without_padding
from ..ssm.memory import Memory
from .layouts import Layout, split_heads


@force_accelerate_hooks("conv1d")
def delta_forward(
    layer: Any,
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Tensor | None = None,
    *,
    layout: Layout,
    **kwargs: Any,
) -> Tensor:
    sequences = Sequences.of(layer, hidden_states, cache, attention_mask, kwargs)
    qkv, g, beta, gate = layout.project(layer, without_padding(hidden_states, attention_mask))
    qkv = sequences.convolve(layer.conv1d, qkv, layer.activation)
    if sequences.boundaries is not None:
        # With no state for each sequence, and no need to know their number, one graph serves every packing.
        g = _at_tokens(_starts(sequences.boundaries), g, -torch.inf)
    if sequences.counted is not None:
        g, beta = (_at_tokens(~sequences.counted, one, 0) for one in (g, beta))
    y = _recur((*split_heads(layer, qkv, beta.shape[2]), g, beta), sequences.memory)
    del qkv, g
    return finish(layer, layout, y, gate)


def finish(layer: Any, layout: Layout, y: Tensor, gate: Tensor) -> Tensor:
    normed = getattr(layer, layout.norm)(y.view(gate.shape), gate)
    out: Tensor = getattr(layer, layout.output)(normed.reshape(*y.shape[:2], y.shape[2] * y.shape[3]))
    return out


def _starts(boundaries: Tensor) -> Tensor:
    """[B, T]: the first token of each sequence but a row's first."""
    return torch.zeros_like(boundaries, dtype=torch.bool).scatter(1, boundaries[:, 1:], True)[:, :-1]


def _at_tokens(chosen: Tensor, values: Tensor, value: float) -> Tensor:
    return values.masked_fill(chosen.view(*chosen.shape, *[1] * (values.dim() - 2)), value)


def _recur(operands: tuple[Tensor, ...], memory: Memory | None) -> Tensor:
    if memory is None:
        y: Tensor = ops.gated_delta_rule(*operands, normalize_qk=True)
        return y
    state, length = memory.recurrent_state(), operands[0].shape[1]
    if state is not None and torch.is_grad_enabled():
        state = state.clone()  # the cache overwrites its own before the backward pass
    elif length == 1 and memory.in_place and state is not None and state.dtype == torch.float32:
        q, k, v, g, beta = (one[:, 0] for one in operands)
        return ops.gated_delta_step(q, k, v, g, beta, state, normalize_qk=True)[:, None]

    # A cache that can roll back wants the state after each of the last tokens.
    recorded = min(memory.states_to_record(), length)
    sizes = [length - recorded] * (recorded < length) + [1] * recorded
    outputs, states = [], []
    for piece in zip(*(one.split(sizes, 1) for one in operands), strict=True) if recorded else [operands]:
        y, last = ops.gated_delta_rule(*piece, normalize_qk=True, state=state, return_state=True)
        outputs.append(y)
        states.append(state := last)
    memory.keep_recurrent_states(states)
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
