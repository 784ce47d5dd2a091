"""The diagonal scan in plain PyTorch: parallel over time, with work and memory linear in the length."""

import torch
from torch import Tensor


def diagonal_scan(a: Tensor, drive: Tensor, state: Tensor | None, reverse: bool) -> Tensor:
    """Time is the second last axis of `drive`, against which `a` broadcasts."""
    if reverse:
        return diagonal_scan(a, drive.flip(-2), state, reverse=False).flip(-2)
    first = drive[..., :1, :] + a * (0 if state is None else state.unsqueeze(-2))
    if a.device.type != "mps":  # which has no float64; squaring doubles the error
        a = a.to(torch.complex128 if a.is_complex() else torch.float64)
    return _from_zero(a, torch.cat([first, drive[..., 1:, :]], -2))


def diagonal_scan_backward(
    a: Tensor, states: Tensor, state: Tensor | None, grad_states: Tensor, reverse: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of each sequence's `a`, of the drive and of the first state, from the scan's result."""
    grad_drive = diagonal_scan(a.conj(), grad_states, None, not reverse)
    first = torch.zeros_like(states[:, :1]) if state is None else state[:, None]
    before = torch.cat([states[:, 1:], first] if reverse else [first, states[:, :-1]], 1)
    return (grad_drive * before.conj()).sum(1), grad_drive, a[:, 0].conj() * grad_drive[:, -1 if reverse else 0]


def _from_zero(a: Tensor, drive: Tensor) -> Tensor:
    """Two steps make one with the square of `a`. That gives the states at odd times, and they give the others."""
    if drive.shape[-2] < 2:
        return drive
    pairs, factor = drive.shape[-2] // 2, a.to(drive.dtype)
    odd = _from_zero(a * a, factor * drive[..., 0 : 2 * pairs : 2, :] + drive[..., 1::2, :])
    states = drive.clone()
    states[..., 1::2, :] = odd
    states[..., 2::2, :] += factor * odd.narrow(-2, 0, (drive.shape[-2] - 1) // 2)
    return states
