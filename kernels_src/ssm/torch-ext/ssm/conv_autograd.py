"""The native convolution, bare or as an autograd node, and the shapes of its results for tracing. x is [B, T, C]."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import native
from ._ops import add_op_namespace_prefix, ops
from .arguments import needs_gradient


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, boundaries: Tensor | None, silu: bool) -> Tensor:
    run = _Convolve.apply if needs_gradient((x, weight, bias)) else ops.causal_conv1d.default
    y: Tensor = run(x, weight, bias, boundaries, silu)
    return y


class _Convolve(torch.autograd.Function):
    """Only the inputs are saved: the backward pass computes the sums again."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, boundaries: Tensor | None, silu: bool
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias, boundaries)
        ctx.silu = silu
        y: Tensor = ops.causal_conv1d.default(x, weight, bias, boundaries, silu)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, boundaries = ctx.saved_tensors
        grad_x, grad_weight, grad_bias = ops.causal_conv1d_backward.default(
            x, weight, bias, boundaries, ctx.silu, grad_y
        )
        return grad_x, grad_weight, None if bias is None else grad_bias, None, None


def _like_x(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _gradients(x: Tensor, weight: Tensor, bias: Tensor | None, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return _like_x(x), _like_x(weight), weight.new_empty(0) if bias is None else _like_x(bias)


if native.DEVICE_TYPE is not None:
    torch.library.register_fake(add_op_namespace_prefix("causal_conv1d"), _like_x)
    torch.library.register_fake(add_op_namespace_prefix("causal_conv1d_update"), _like_x)
    torch.library.register_fake(add_op_namespace_prefix("causal_conv1d_backward"), _gradients)
