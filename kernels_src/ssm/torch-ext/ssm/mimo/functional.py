"""The selective scan and its decode step: each checks its arguments and picks the way to run them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime import (
    DEVICE_TYPE,
    NO_WORK,
    Obstacle,
    autocast,
    checked_once,
    is_transformed,
    mark_written,
    needs_gradient,
    runs_natively,
    without_autocast,
)
from ..boundaries import check_boundaries
from . import fitting, native, reference
from .autograd import NO_GRADIENT, WithoutGradient
from .checks import check_inputs, check_same_dtype, check_state, check_updatable
from .operands import Inputs, MimoState
from .sequences import scan_sequences

_SPLIT_PAIRS = {"split": True, "adjacent": False}


def mimo_scan(
    x: Tensor,
    b: Tensor,
    c: Tensor,
    dt: Tensor,
    log_decay: Tensor,
    *,
    trap: Tensor | None = None,
    omega: Tensor | None = None,
    z: Tensor | None = None,
    b_bias: Tensor | None = None,
    c_bias: Tensor | None = None,
    w_x: Tensor | None = None,
    w_z: Tensor | None = None,
    w_o: Tensor | None = None,
    skip: Tensor | None = None,
    norm_w: Tensor | None = None,
    pairing: str = "split",
    state: Sequence[Tensor] | None = None,
    cu_seqlens: Tensor | None = None,
    return_state: bool = False,
) -> Any:
    """The selective scan of Mamba-3, and of Mamba-2 as its simplest case.

    The sizes are batch B, length T, heads H, width P, rank R, groups G, states N and angles K.

    Args:
        x: [B, T, H, P], the values.
        b, c: [B, T, R, G, N], which write and read the state, in the dtype of x. G divides H.
        dt, log_decay: [B, T, H], the step and the logarithm of the decay, which is at most 0.
        trap: [B, T, H], the logit of a token's share of its step. The token before has the rest, or without it none.
        omega: [B, T, H, K]. Each token turns K pairs of columns of b and c further by `pi * tanh(omega) * dt`.
        z: [B, T, H, P], the gate, in the dtype of x.
        b_bias, c_bias: [H, R, N], added before the rotation.
        w_x, w_z, w_o: [H, R, P], which take x and z to each rank, and the ranks to y. Absent means 1.
        skip: [H], the weight with which each rank's values pass the state by.
        norm_w: [H, P], the weight of an RMS norm of each rank's output, before the gate.
        pairing: angle j turns columns j and j + N / 2 if "split", and 2j and 2j + 1 if "adjacent".
        state: a `MimoState` to go on from. It is not changed.
        cu_seqlens: the boundaries of packed sequences, from 0 on: [S + 1] for a batch of 1, or [B, S + 1].
            Positions from the last boundary on are unused. `state` is that of a row's first sequence that has tokens,
            and the returned one that of its last.
        return_state: whether to return the state after the last token too.

    Returns:
        y [B, T, H, P] in the dtype of x, or autocast's; with `return_state`, y and a `MimoState`.
    """
    x, b, c, z = autocast(x, b, c, z)
    inputs = Inputs(x, b, c, dt, log_decay, trap, omega, z, b_bias, c_bias, w_x, w_z, w_o, skip, norm_w)
    obstacle = _check_scan(inputs, pairing, state)
    if cu_seqlens is not None:
        check_boundaries(cu_seqlens, x)
    inputs, carried = _without_empty_omega(inputs), None if state is None else MimoState(*state)
    natively = runs_natively("mimo_scan", obstacle)
    with without_autocast(x):
        y, last = scan_sequences(inputs, pairing, carried, cu_seqlens, bool(return_state), natively)
    return y if last is None else (y, last)


@checked_once
def _check_scan(inputs: Inputs, pairing: str, state: Sequence[Tensor] | None) -> Obstacle:
    check_inputs(inputs, pairing, ("batch", "length"))
    check_same_dtype(inputs)
    inputs = _without_empty_omega(inputs)
    if state is not None:
        check_state(state, inputs)
    return NO_WORK if inputs.x.numel() == 0 else fitting.scan_obstacle(inputs)


def mimo_step(
    x: Tensor,
    b: Tensor,
    c: Tensor,
    dt: Tensor,
    log_decay: Tensor,
    state: Sequence[Tensor],
    *,
    trap: Tensor | None = None,
    omega: Tensor | None = None,
    z: Tensor | None = None,
    b_bias: Tensor | None = None,
    c_bias: Tensor | None = None,
    w_x: Tensor | None = None,
    w_z: Tensor | None = None,
    w_o: Tensor | None = None,
    skip: Tensor | None = None,
    norm_w: Tensor | None = None,
    pairing: str = "split",
) -> Tensor:
    """One token of `mimo_scan`: the same arguments without the axis T, in any mix of dtypes.

    Updates `state` in place, and returns y [B, H, P] in the dtype of x, or autocast's. It has no gradient.
    """
    (x,) = autocast(x)
    tensors = (x, b, c, dt, log_decay, trap, omega, z, b_bias, c_bias, w_x, w_z, w_o, skip, norm_w)
    if torch.compiler.is_compiling() or is_transformed():
        y = _checked_step(Inputs(*tensors), state, pairing)
        if needs_gradient(*tensors) and not is_transformed():
            raise RuntimeError(NO_GRADIENT)
        return y
    if not torch.is_grad_enabled():
        return _step(tensors, state, pairing)
    with torch.no_grad():
        y = _step(tensors, state, pairing)
    return WithoutGradient.apply(y, *tensors, *state) if needs_gradient(*tensors, *state) else y


def _step(tensors: Any, state: Sequence[Tensor], pairing: str) -> Tensor:
    """Even to look the checks up takes longer than the kernel. The op makes them all before it changes anything."""
    if isinstance(tensors[0], Tensor) and tensors[0].device.type == DEVICE_TYPE:
        try:
            y = native.mimo_step(*tensors, *state, _SPLIT_PAIRS[pairing])
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, KeyError):
            pass
        else:
            mark_written(*state)
            return y
    return _checked_step(Inputs(*tensors), state, pairing)


def _checked_step(inputs: Inputs, state: Sequence[Tensor], pairing: str) -> Tensor:
    check_inputs(inputs, pairing, ("batch",))
    inputs = _without_empty_omega(inputs)
    check_state(state, inputs)
    carried = MimoState(*state)
    check_updatable(carried, inputs.x)
    if inputs.x.numel() == 0:
        return inputs.x.clone()
    if runs_natively("mimo_step", fitting.step_obstacle(inputs, carried)):
        mark_written(*carried)
        return native.mimo_step(*inputs, *carried, pairing == "split")
    with without_autocast(inputs.x):
        return reference.step(inputs, carried, pairing)


def _without_empty_omega(inputs: Inputs) -> Inputs:
    if inputs.omega is None or inputs.omega.shape[-1] > 0:
        return inputs
    tensors: list[Any] = [None if name == "omega" else one for name, one in zip(Inputs._fields, inputs, strict=True)]
    return Inputs(*tensors)
