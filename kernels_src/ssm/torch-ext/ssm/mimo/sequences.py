"""Takes the trapezoid rule, packed sequences and a carried state to a recurrence with one term, and back."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..precision import cast, precision_for
from . import fitting, reference
from .operands import Inputs, MimoState, Recurrence, state_shapes_for
from .trapezoid import trapezoid


class _Packing(NamedTuple):
    restarts: Tensor  # bool [B, T]: the first token of each sequence but the first
    unused: Tensor  # bool [B, T, 1]
    bounds: Tensor  # int64 [B, S + 1]; the last is the number of tokens in use


def scan_sequences(
    inputs: Inputs, pairing: str, carried: MimoState | None, cu_seqlens: Tensor | None, keep: bool, natively: bool
) -> tuple[Tensor, MimoState | None]:
    """y, and with `keep` the state after the last token."""
    dtype = precision_for(inputs.x)
    if carried is not None:
        carried = MimoState(*[cast(part, dtype) for part in carried])
    if inputs.x.numel() == 0:
        return _nothing(inputs), _copy_of(carried, inputs) if keep else None

    packing = None if cu_seqlens is None else _packing(cu_seqlens, inputs.x)
    terms = _recurrence(inputs, carried, packing, natively)
    y, last, phase = (fitting.scan if natively else reference.scan)(terms, pairing, keep)
    if last is None:
        return y, None

    k_prev, x_prev = _last_token(terms, phase, pairing, packing)
    if packing is not None:  # A row without a token keeps what it had.
        idle, given = packing.unused[:, :1], carried is not None and carried.k_prev is not None
        k_prev = torch.where(idle[..., None], carried.k_prev if carried and given else 0.0, k_prev)
        x_prev = torch.where(idle, carried.x_prev if carried and given else 0.0, x_prev)
    if phase is None:
        phase = last.new_empty(*last.shape[:2], 0)
    return y, MimoState(phase.contiguous(), last.contiguous(), k_prev.contiguous(), x_prev.contiguous())


def _packing(cu_seqlens: Tensor, x: Tensor) -> _Packing:
    """No value is read on the host, and none can lead out of bounds."""
    batch, length = x.shape[:2]
    bounds = cu_seqlens.long().reshape(batch, -1).clamp(0, length)
    end = bounds[:, -1:]
    inner = torch.where(bounds < end, bounds, 0)
    tokens = torch.arange(length, device=x.device)
    restarts = bounds.new_zeros(batch, length, dtype=torch.bool).scatter(1, inner, True) & (tokens > 0)
    return _Packing(restarts, (tokens >= end)[..., None], bounds)


def _recurrence(inputs: Inputs, carried: MimoState | None, packing: _Packing | None, natively: bool) -> Recurrence:
    x, b, c, dt, log_decay, trap, omega, z, *per_head = inputs
    dtype = precision_for(x)
    dt, log_decay = cast(dt, dtype), cast(log_decay, dtype)
    b_bias, c_bias, w_x, w_z, w_o, skip, norm_w = (cast(weight, dtype) for weight in per_head)
    if omega is not None and omega.dtype == torch.float64:
        omega = omega.to(dtype)
    restarts = bounds = None
    if packing is not None:  # An unused position leaves the state and the phase as they are.
        restarts, unused, bounds = packing
        dt, log_decay = dt.masked_fill(unused, 0), log_decay.masked_fill(unused, 0)
        trap = None if trap is None else trap.masked_fill(unused, 0)
        log_decay = log_decay.masked_fill(restarts[..., None] & (log_decay < math.inf), -math.inf)  # a NaN stays

    now = later = None
    first = None if carried is None else carried.state
    if trap is not None:
        now, later = (trapezoid if natively else reference.trapezoid)(dt, cast(trap, dtype), restarts)
        if carried is not None:
            first = reference.with_previous_token(carried, dt[:, 0] - now[:, 0], w_x)
    start = None if carried is None or omega is None else carried.phase
    weights = (b_bias, c_bias, w_x, w_z, w_o, skip, norm_w)
    return Recurrence(x, z, b, c, log_decay, now, later, *weights, omega, dt, start, first, restarts, bounds)


def _last_token(
    terms: Recurrence, phase: Tensor | None, pairing: str, packing: _Packing | None
) -> tuple[Tensor, Tensor]:
    """k_prev and x_prev. They are copies, so that a step may overwrite them."""
    if packing is None:
        b, x = terms.b[:, -1], terms.x[:, -1]
    else:
        rows, tokens = torch.arange(terms.x.shape[0], device=terms.x.device), (packing.bounds[:, -1] - 1).clamp_min(0)
        b, x = terms.b[rows, tokens].masked_fill(packing.unused[:, :1, None], 0), terms.x[rows, tokens]
    b, x = (tensor.to(terms.dt.dtype, copy=True) for tensor in (b, x))
    return reference.head_vectors(b, terms.b_bias, phase, x.shape[1], pairing).transpose(1, 2), x


def _nothing(inputs: Inputs) -> Tensor:
    """An empty y that depends on every input, so that each gets a gradient of zero."""
    y = inputs.x
    for tensor in inputs[1:]:
        if tensor is not None:
            y = y + tensor.sum().to(y.dtype)
    return y


def _copy_of(carried: MimoState | None, inputs: Inputs) -> MimoState:
    dtype, parts = precision_for(inputs.x), carried or (None,) * 4
    return MimoState(
        *[
            inputs.x.new_zeros(shape, dtype=dtype)
            if part is None
            else part.clone(memory_format=torch.contiguous_format)
            for part, shape in zip(parts, state_shapes_for(inputs), strict=True)
        ]
    )
