"""The selective scan and its decode step: each checks its arguments and picks the way to run them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import mimo_fakes, mimo_fitting, mimo_reference, native  # noqa: F401 (the first registers itself)
from ._ops import ops
from .arguments import autocast_dtype, cast, needs_gradient
from .mimo_autograd import NO_GRADIENT, WithoutGradient
from .mimo_checks import check_boundaries, check_inputs, check_same_dtype, check_updatable, checked_state
from .mimo_operands import Inputs, MimoState
from .mimo_sequences import Scanner, scan_with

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
) -> Tensor | tuple[Tensor, MimoState]:
    """The selective scan of Mamba-3, and of Mamba-2 as its simplest case. `Inputs` has the shapes.

    Returns y [B, T, H, P], and with `return_state` also the state after the last token.
    """
    device_type = x.device.type if isinstance(x, Tensor) else "meta"
    autocast = autocast_dtype(device_type)
    if autocast is not None:
        x, b, c, z = (cast(tensor, autocast) for tensor in (x, b, c, z))
    inputs = Inputs(x, b, c, dt, log_decay, trap, omega, z, b_bias, c_bias, w_x, w_z, w_o, skip, norm_w)
    check_inputs(inputs, pairing, ("batch", "length"))
    check_same_dtype(inputs)
    inputs = _without_empty_omega(inputs)
    carried = None if state is None else checked_state(state, inputs)
    if cu_seqlens is not None:
        check_boundaries(cu_seqlens, x)

    scanner: Scanner = mimo_fitting.scan
    if x.numel() > 0 and not native.takes("mimo_scan", device_type, x.dtype, mimo_fitting.scan_obstacle(inputs)):
        scanner = mimo_reference.scan
    if autocast is None:
        y, last = scan_with(scanner, inputs, pairing, carried, cu_seqlens, bool(return_state))
    else:
        with torch.autocast(device_type, enabled=False):
            y, last = scan_with(scanner, inputs, pairing, carried, cu_seqlens, bool(return_state))
    return y if last is None else (y, last)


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
    """One token of `mimo_scan`, without the axis T. Updates the state in place, and returns y [B, H, P]."""
    device_type = x.device.type if isinstance(x, Tensor) else "meta"
    autocast = autocast_dtype(device_type)
    if autocast is not None:
        x = cast(x, autocast)
    tensors = (x, b, c, dt, log_decay, trap, omega, z, b_bias, c_bias, w_x, w_z, w_o, skip, norm_w)
    if torch.compiler.is_compiling():
        y = _checked_step(Inputs(*tensors), state, pairing, device_type)
        if needs_gradient(tensors):
            raise RuntimeError(NO_GRADIENT)
        return y
    if not torch.is_grad_enabled():
        return _step(tensors, state, pairing, device_type)
    with torch.no_grad():
        y = _step(tensors, state, pairing, device_type)
    return WithoutGradient.apply(y, *tensors, *state) if needs_gradient((*tensors, *state)) else y


def _step(tensors: Any, state: Sequence[Tensor], pairing: str, device_type: str) -> Tensor:
    """The checks in Python would take longer than the kernel. The op makes the same ones before it changes anything."""
    if device_type == native.DEVICE_TYPE:
        try:
            y: Tensor = ops.mimo_step.default(*tensors, *state, _SPLIT_PAIRS[pairing])
        except (RuntimeError, TypeError, KeyError):
            pass
        else:
            # Autograd doesn't see the op write, and would use a saved state that has changed.
            torch.autograd.graph.increment_version([part for part in state if part is not None])
            return y
    return _checked_step(Inputs(*tensors), state, pairing, device_type)


def _checked_step(inputs: Inputs, state: Sequence[Tensor], pairing: str, device_type: str) -> Tensor:
    check_inputs(inputs, pairing, ("batch",))
    inputs = _without_empty_omega(inputs)
    carried = checked_state(state, inputs)
    check_updatable(carried, inputs.x)
    if inputs.x.numel() == 0:
        return inputs.x.clone()
    y: Tensor
    if native.takes("mimo_step", device_type, inputs.x.dtype, mimo_fitting.step_obstacle(inputs, carried)):
        y = ops.mimo_step.default(*inputs, *carried, pairing == "split")
    elif autocast_dtype(device_type) is None:
        y = mimo_reference.step(inputs, carried, pairing)
    else:
        with torch.autocast(device_type, enabled=False):
            y = mimo_reference.step(inputs, carried, pairing)
    return y


def _without_empty_omega(inputs: Inputs) -> Inputs:
    if inputs.omega is None or inputs.omega.shape[-1] > 0:
        return inputs
    tensors: list[Any] = [None if name == "omega" else one for name, one in zip(Inputs._fields, inputs, strict=True)]
    return Inputs(*tensors)
