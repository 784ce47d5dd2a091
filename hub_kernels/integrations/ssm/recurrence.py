"""A Mamba-2 mixer's recurrence on our scan and step."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import ops
from .memory import Memory
from .step_sizes import fused_step_sizes


def recur(
    mixer: Any,
    inputs: Tensor,
    dt: Tensor,
    memory: Memory | None,
    boundaries: Tensor | None,
    counted: Tensor | None = None,
) -> Tensor:
    """The convolution's result [B, T, channels] and the raw step [B, T, heads] give y [B, T, heads, width].

    A position that is False in `counted` [B, T] leaves the state as it is.
    """
    batch, length, _ = inputs.shape
    groups, states = mixer.n_groups, mixer.ssm_state_size
    x, b, c = inputs.split([mixer.intermediate_size, groups * states, groups * states], -1)
    x = x.view(batch, length, mixer.num_heads, mixer.head_dim)
    b, c = b.view(batch, length, 1, groups, states), c.view(batch, length, 1, groups, states)
    if length == 1 and memory is not None and memory.in_place:
        only = x[:, 0], b[:, 0], c[:, 0]
        if _can_step(state := memory.recurrent_state(), torch.float32, *only, mixer.D) and (
            sizes := fused_step_sizes(dt[:, 0], mixer.dt_bias, mixer.A_log, "exp")
        ):
            return ops.mimo_step(*only, *sizes, _carried(state), skip=mixer.D)[:, None]

    precision = torch.float64 if x.dtype == torch.float64 else torch.float32
    dt, rate = F.softplus(dt.to(precision) + mixer.dt_bias), -mixer.A_log.to(precision).exp()
    if memory is None:
        dt = _limited(mixer, dt)
        y: Tensor = ops.mimo_scan(x, b, c, dt, dt * rate, skip=mixer.D, cu_seqlens=boundaries)
        return y

    state = memory.recurrent_state()
    stepped = 1 if length == 1 and state is not None else min(memory.states_to_record(), length)
    scanned = length - stepped
    outputs, passed = [], []
    if scanned > 0 or length == 0:
        tokens = (x, b, c, _limited(mixer, dt) if counted is None else _limited(mixer, dt) * counted[..., None])
        y, state = _scan([one[:, :scanned] for one in tokens] if stepped else tokens, rate, mixer.D, state, boundaries)
        outputs.append(y)
        passed.append(state)
    for token in range(scanned, length):  # Stock code doesn't limit the step of these.
        y, state = _step([one[:, token] for one in (x, b, c, dt)], rate, mixer.D, state, memory.in_place)
        outputs.append(y)
        passed.append(state)
    memory.keep_recurrent_states(passed)
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)


def _limited(mixer: Any, dt: Tensor) -> Tensor:
    low, high = mixer.time_step_limit
    return dt if low <= 0 and high == math.inf else dt.clamp(low, high)


def _scan(
    tokens: Sequence[Tensor], rate: Tensor, skip: Tensor, state: Tensor | None, boundaries: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    x, b, c, dt = tokens
    if state is not None and torch.is_grad_enabled():
        state = state.clone()  # the cache overwrites its own before the backward pass
    y, last = ops.mimo_scan(
        x, b, c, dt, dt * rate, skip=skip, state=_carried(state), cu_seqlens=boundaries, return_state=True
    )
    return y, last.state


def _step(
    token: Sequence[Tensor], rate: Tensor, skip: Tensor, state: Tensor | None, in_place: bool
) -> tuple[Tensor, Tensor]:
    x, b, c, dt = token
    if state is None or not _can_step(state, dt.dtype, *token, rate, skip):
        return _scan([one[:, None] for one in token], rate, skip, state)
    if not in_place:
        state = state.clone()
    return ops.mimo_step(x, b, c, dt, dt * rate, _carried(state), skip=skip)[:, None], state


def _carried(state: Tensor | None) -> Any:
    return None if state is None else (None, state, None, None)


def _can_step(state: Tensor | None, precision: torch.dtype, *operands: Tensor) -> bool:
    """Our step has no gradient, and takes a state as our scan leaves it. Other code may have filled the cache."""
    if state is None or state.dtype != precision or not state.is_contiguous():
        return False
    return not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (state, *operands)))
