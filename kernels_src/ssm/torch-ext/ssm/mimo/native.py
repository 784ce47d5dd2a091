"""The selective scan's native ops, each given by the shapes of its results. mimo.h says what they compute."""

from typing import Any

import torch
from torch import Tensor

from .._runtime import DEVICE_TYPE, native_op


def checkpoint_interval(rank: int) -> int:
    """As in mimo.h."""
    if DEVICE_TYPE == "cuda":
        return 1024 if rank == 1 else 512 if rank == 2 else 256 if rank <= 4 else 128
    return 128 if rank <= 2 else 64


def _floats(x: Tensor, shape: tuple[int, ...], wanted: bool = True) -> Tensor:
    return x.new_empty(shape if wanted else (0,), dtype=torch.float32)


@native_op
def step_sizes(delta: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _floats(delta, delta.shape), _floats(delta, delta.shape)


@native_op
def mimo_trapezoid(dt: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _floats(dt, dt.shape), _floats(dt, dt.shape)


@native_op
def mimo_trapezoid_backward(dt: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _floats(dt, dt.shape), _floats(dt, dt.shape)


@native_op
def mimo_phases(omega: Tensor, *_: Any) -> Tensor:
    return _floats(omega, omega.shape)


@native_op
def mimo_phases_backward(omega: Tensor, dt: Tensor, grad_turns: Tensor) -> tuple[Tensor, Tensor]:
    return omega.new_empty(omega.shape), dt.new_empty(dt.shape)


def _scanned(x: Tensor, z: Tensor | None, b: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    (batch, length, heads, width), (rank, _, states) = x.shape, b.shape[2:]
    want_last, want_checkpoints = others[-2:]
    interval = checkpoint_interval(rank)
    count = (length + interval - 1) // interval
    checkpoints = _floats(x, (batch * heads * count * width * states,), want_checkpoints)
    return x.new_empty(x.shape), _floats(x, (batch, heads, width, states), want_last), checkpoints


def _gradients(x: Tensor, z: Tensor | None, *others: Any) -> tuple[Tensor, ...]:
    tensors, want_first = others[:-7], others[-1]  # from b to the phases
    grads = [_floats(x, (0,)) if tensor is None else tensor.new_empty(tensor.shape) for tensor in tensors]
    grad_first = _floats(x, (x.shape[0], *x.shape[2:], tensors[0].shape[-1]), want_first)
    return x.new_empty(x.shape), x.new_empty((0,) if z is None else x.shape), *grads, grad_first


@native_op
def mimo_scan(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _scanned(*arguments)


@native_op
def mimo_scan_backward(*arguments: Any) -> tuple[Tensor, ...]:
    return _gradients(*arguments)


@native_op
def mimo_packed_scan(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x = arguments[0]
    fault_bytes = 5 * x.shape[0] * x.shape[1] * x.shape[2]  # Faults::kCellBytes for each head of each token
    return *_scanned(*arguments[:-3]), x.new_empty(fault_bytes, dtype=torch.uint8)


@native_op
def mimo_packed_scan_backward(*arguments: Any) -> tuple[Tensor, ...]:
    return _gradients(*arguments[:-2])


@native_op
def mimo_step(x: Tensor, *others: Any) -> Tensor:
    """A real call ends up here too if one weight was left on the meta device."""
    if any(isinstance(other, Tensor) and other.device != x.device for other in others):
        raise RuntimeError(f"expected all operands on {x.device}")
    return x.new_empty(x.shape)
