"""The native trapezoid rule, as an autograd node."""

from typing import Any

import torch
from torch import Tensor

from .._runtime import differentiable
from . import native, reference


class _Trapezoid(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dt: Tensor, trap: Tensor, restarts: Tensor | None) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(dt, trap, restarts)
        return native.mimo_trapezoid(dt, trap, restarts)

    @staticmethod
    def backward(ctx: Any, grad_now: Tensor, grad_later: Tensor) -> tuple[Tensor | None, ...]:
        return *native.mimo_trapezoid_backward(*ctx.saved_tensors, grad_now, grad_later), None

    @staticmethod
    def replay(ctx: Any, dt: Tensor, trap: Tensor, restarts: Tensor | None) -> tuple[Tensor, Tensor]:
        return reference.trapezoid(dt, trap, restarts)


trapezoid = differentiable("mimo_scan", _Trapezoid, native.mimo_trapezoid)
