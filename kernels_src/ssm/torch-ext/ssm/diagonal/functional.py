"""The diagonal scan: checks its arguments and picks the way to run them."""

import torch
from torch import Tensor

from .._runtime import (
    NO_WORK,
    Obstacle,
    check_tensor,
    checked_once,
    obstacle_to,
    runs_natively,
)
from ..precision import cast
from . import reference
from .autograd import from_parts, scan_diagonal, to_parts

_DOUBLE_DTYPES = (torch.float64, torch.complex128)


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
    a, drive, state = cast(a, dtype), cast(drive, dtype), cast(state, dtype)
    if not runs_natively("diagonal_scan", obstacle):
        return reference.diagonal_scan(a, drive, state, bool(reverse))
    operands = (to_parts(a.reshape(-1, a.shape[-1])), to_parts(drive), None if state is None else to_parts(state))
    return from_parts(scan_diagonal(*operands, bool(reverse)))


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
