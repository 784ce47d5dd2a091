"""The kernel's Python API. Import only torch, the standard library and, relatively, this package."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

# The builder adds this subpackage.
from ._runtime import (
    ExampleCall,
    Obstacle,
    check_floats,
    checked_once,
    differentiable,
    native_op,
    obstacle_to,
    runs_natively,
    set_fallback_handler,
)

__all__ = ["example_calls", "layers", "scale", "set_fallback_handler"]


def scale(x: Tensor, factor: float) -> Tensor:
    """`x * factor`."""
    if runs_natively("scale", _check(x)):
        return _scale(x, float(factor))
    return x * factor  # The reference, which also runs where nothing can be built.


def example_calls(device: torch.device) -> Iterator[ExampleCall]:
    """What `hub-kernels verify` runs natively and on the reference, forward and backward."""
    yield "scale", (torch.randn(3, 1001, device=device), 1.5), {}


@checked_once
def _check(x: Tensor) -> Obstacle:
    """Raises for a bad argument. For a good one that the kernel can't take, it returns the reason."""
    check_floats("x", x, None)
    return obstacle_to([torch.float32], x)


@native_op
def scale_into(x: Tensor, factor: float, out: Tensor) -> None:
    """The op of this name in binding.cpp. While it is traced, this body makes its empty results: here, none."""


def _native_scale(x: Tensor, factor: float) -> Tensor:
    out = x.new_empty(x.shape)
    scale_into(x.contiguous(), factor, out)
    return out


class _Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return _native_scale(x, factor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _native_scale(grad, ctx.factor), None

    @staticmethod
    def plain_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        """For second derivatives."""
        return grad * ctx.factor, None


_scale = differentiable("scale", _Scale, _native_scale)

from . import layers  # noqa: E402 (it imports `scale`)
