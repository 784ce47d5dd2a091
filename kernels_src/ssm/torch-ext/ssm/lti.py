"""The time-invariant scans: each checks its arguments and picks the way to run them."""

import torch
from torch import Tensor

from . import lti_reference
from ._runtime import (
    KERNEL_FLOATS,
    NO_WORK,
    Obstacle,
    autocast,
    check_floats,
    check_tensor,
    checked_once,
    obstacle_to,
    runs_natively,
    without_autocast,
)
from .lti_autograd import from_parts, scan_diagonal, scan_system, to_parts

MAX_STATES, MAX_CHANNELS = 1024, 64  # as in lti.h
_DOUBLE_DTYPES = (torch.float64, torch.complex128)


def lti_scan(
    u: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, *, state: Tensor | None = None, return_state: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """A time-invariant system for each head: s[t] = a * s[t - 1] + b @ u[t] and y[t] = s[t] @ c + u[t] @ d.

    Args:
        u: [T, heads, B, L]. The native kernels take L up to 64.
        a: [heads, N], used in fp32. The native kernels take N up to 1024.
        b, c, d: [heads, N, L] twice and [heads, L, L], each in any floating-point dtype.
        state: [heads, B, N], the state before the first step. By default zero.
        return_state: also return the state after the last step, in fp32.

    Returns:
        y of the shape of `u`, in its dtype, or autocast's.
    """
    (u,) = autocast(u)
    obstacle = _check_system(u, a, b, c, d, state)
    precision = torch.float64 if u.dtype == torch.float64 else torch.float32
    a, state = _cast(a, precision), None if state is None else _cast(state, precision)
    if runs_natively("lti_scan", obstacle):
        b, c, d = (tensor.float() if tensor.dtype == torch.float64 else tensor for tensor in (b, c, d))
        y, last = scan_system(u, a, b, c, d, state)
    else:
        with without_autocast(u):
            y, last = lti_reference.lti_scan(u, a, b, c, d, state)
    return (y, last) if return_state else y


def diagonal_scan(a: Tensor, drive: Tensor, *, state: Tensor | None = None, reverse: bool = False) -> Tensor:
    """Every state of s[t] = a * s[t - 1] + drive[t], real or complex.

    Args:
        a: [N], or [B, 1, N] for a value of its own in each sequence.
        drive: [B, T, N].
        state: [B, N], the state before the first step. By default zero.
        reverse: run from the last step to the first, so that s[t] = a * s[t + 1] + drive[t].

    Returns:
        [B, T, N]: complex if any operand is, and in single precision at least, also under autocast.
    """
    obstacle, dtype = _check_diagonal(a, drive, state)
    a, drive, state = _cast(a, dtype), _cast(drive, dtype), None if state is None else _cast(state, dtype)
    if not runs_natively("diagonal_scan", obstacle):
        return lti_reference.diagonal_scan(a, drive, state, bool(reverse))
    operands = (to_parts(a.reshape(-1, a.shape[-1])), to_parts(drive), None if state is None else to_parts(state))
    return from_parts(scan_diagonal(*operands, bool(reverse)))


@checked_once
def _check_system(u: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, state: Tensor | None) -> Obstacle:
    check_floats("u", u, ("steps", "heads", "batch", "channels"))
    _, heads, batch, channels = u.shape
    check_floats("a", a, (heads, "states"), u)
    states = a.shape[1]
    check_floats("b", b, (heads, states, channels), u)
    check_floats("c", c, (heads, states, channels), u)
    check_floats("d", d, (heads, channels, channels), u)
    if state is not None:
        check_floats("state", state, (heads, batch, states), u)
    if u.numel() == 0 or states == 0:
        return NO_WORK
    if states > MAX_STATES or channels > MAX_CHANNELS:
        return f"the kernels take at most {MAX_STATES} states and {MAX_CHANNELS} channels; use more and smaller heads"
    return obstacle_to(KERNEL_FLOATS, u, a, b, c, d, state)


@checked_once
def _check_diagonal(a: Tensor, drive: Tensor, state: Tensor | None) -> tuple[Obstacle, torch.dtype]:
    """Also returns the dtype of the result."""
    check_tensor("drive", drive, ("batch", "steps", "states"))
    batch, _, width = drive.shape
    operands = [("drive", drive), ("a", a)] + ([] if state is None else [("state", state)])
    for name, tensor in operands:
        check_tensor(name, tensor, None, drive)
        if not (tensor.is_floating_point() or tensor.is_complex()):
            raise TypeError(f"expected {name} in a floating-point or complex dtype, got {tensor.dtype}; cast it")
    if a.shape != (width,) and a.shape != (1, 1, width) and a.shape != (batch, 1, width):
        raise ValueError(
            f"expected a of shape [{width}] or [{batch}, 1, {width}], got {list(a.shape)}; "
            "for a decay that changes with time, use mimo_scan"
        )
    if state is not None:
        check_tensor("state", state, (batch, width))

    double = any(tensor.dtype in _DOUBLE_DTYPES for _, tensor in operands)
    if any(tensor.is_complex() for _, tensor in operands):
        dtype = torch.complex128 if double else torch.complex64
    else:
        dtype = torch.float64 if double else torch.float32
    obstacle = "the kernels work in single precision at most, got double; cast the model" if double else None
    return NO_WORK if drive.numel() == 0 else obstacle or obstacle_to(None, drive, a, state), dtype


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Faster than `to` where there is nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)
