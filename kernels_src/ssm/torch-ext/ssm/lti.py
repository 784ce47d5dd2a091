"""The time-invariant scans: each checks its arguments and picks the way to run them."""

import torch
from torch import Tensor

from . import lti_reference, native
from ._ops import ops
from .arguments import autocast_dtype, cast, check_axes, check_floats, needs_gradient
from .lti_autograd import DiagonalScan, LtiScan

MAX_STATES, MAX_CHANNELS = 1024, 64  # as in lti.h
_TOO_LARGE = f"the kernels take at most {MAX_STATES} states and {MAX_CHANNELS} channels; use more and smaller heads"
_DOUBLE_DTYPES = (torch.float64, torch.complex128)


def lti_scan(
    u: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, *, state: Tensor | None = None, return_state: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """s[t] = a * s[t - 1] + b @ u[t] and y[t] = s[t] @ c + u[t] @ d, for each head and sequence."""
    check_axes("u", u, ("steps", "heads", "batch", "channels"))
    check_axes("a", a, ("heads", "states"))
    (_, heads, batch, channels), states, device = u.shape, a.shape[1], u.device
    check_floats("u", u, u.shape, device)
    check_floats("a", a, (heads, states), device)
    check_floats("b", b, (heads, states, channels), device)
    check_floats("c", c, (heads, states, channels), device)
    check_floats("d", d, (heads, channels, channels), device)
    if state is not None:
        check_floats("state", state, (heads, batch, states), device)

    autocast = autocast_dtype(device.type)
    if autocast is not None:
        u = cast(u, autocast)
    precision = torch.float64 if u.dtype == torch.float64 else torch.float32
    a, state = _cast(a, precision), None if state is None else _cast(state, precision)
    obstacle = _TOO_LARGE if states > MAX_STATES or channels > MAX_CHANNELS else None
    if u.numel() > 0 and states > 0 and native.takes("lti_scan", device.type, precision, obstacle):
        b, c, d = (tensor.float() if tensor.dtype == torch.float64 else tensor for tensor in (b, c, d))
        operands = (u, a, b, c, d, state)
        y, last = LtiScan.apply(*_distinct(operands)) if needs_gradient(operands) else ops.lti_scan.default(*operands)
    elif autocast is None:
        y, last = lti_reference.lti_scan(u, a, b, c, d, state)
    else:
        with torch.autocast(device.type, enabled=False):
            y, last = lti_reference.lti_scan(u, a, b, c, d, state)
    return (y, last) if return_state else y


def diagonal_scan(a: Tensor, drive: Tensor, *, state: Tensor | None = None, reverse: bool = False) -> Tensor:
    """Every s[t] = a * s[t - 1] + drive[t], or with `reverse` a * s[t + 1] + drive[t]."""
    dtype = _check_diagonal(a, drive, state)
    a, drive, state = _cast(a, dtype), _cast(drive, dtype), None if state is None else _cast(state, dtype)
    if drive.numel() == 0 or not native.takes("diagonal_scan", drive.device.type, dtype):
        return lti_reference.diagonal_scan(a, drive, state, bool(reverse))
    operands = (_parts(a.reshape(-1, a.shape[-1])), _parts(drive), None if state is None else _parts(state))
    run = DiagonalScan.apply if needs_gradient(operands) else ops.diagonal_scan.default
    states: Tensor = run(*operands, bool(reverse))
    return torch.view_as_complex(states) if dtype.is_complex else states.squeeze(-1)


def _check_diagonal(a: Tensor, drive: Tensor, state: Tensor | None) -> torch.dtype:
    """Returns the dtype of the result."""
    check_axes("drive", drive, ("batch", "steps", "states"))
    batch, _, width = drive.shape
    operands = [("drive", drive), ("a", a)] + ([] if state is None else [("state", state)])
    for name, tensor in operands:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"expected {name} as a tensor, got {type(tensor).__name__}")
        if not (tensor.is_floating_point() or tensor.is_complex()):
            raise TypeError(f"expected {name} in a floating-point or complex dtype, got {tensor.dtype}; cast it")
        if tensor.device != drive.device:
            raise ValueError(f"expected {name} on {drive.device}, got {tensor.device}; move it there")
    if a.shape != (width,) and a.shape != (1, 1, width) and a.shape != (batch, 1, width):
        raise ValueError(
            f"expected a of shape [{width}] or [{batch}, 1, {width}], got {list(a.shape)}; "
            "for a decay that changes with time, use mimo_scan"
        )
    if state is not None and state.shape != (batch, width):
        raise ValueError(f"expected state of shape [{batch}, {width}], got {list(state.shape)}; reshape or expand it")
    double = any(tensor.dtype in _DOUBLE_DTYPES for _, tensor in operands)
    if any(tensor.is_complex() for _, tensor in operands):
        return torch.complex128 if double else torch.complex64
    return torch.float64 if double else torch.float32


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Faster than `to` where there is nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _parts(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor.unsqueeze(-1)


def _distinct(tensors: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    """Dynamo refuses a node that gets one tensor twice."""
    if not torch.compiler.is_compiling():
        return tensors
    return tuple(None if tensor is None else tensor.view_as(tensor) for tensor in tensors)
