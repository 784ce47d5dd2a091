"""The convolution's native ops, each given by the shapes of its results, and their autograd node. x is [B, T, C]."""

from typing import Any

import torch
from torch import Tensor

from .._runtime import differentiable, native_op
from . import reference


@native_op
def causal_conv1d(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@native_op
def causal_conv1d_update(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@native_op
def causal_conv1d_backward(x: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    grad_bias = weight.new_empty(0) if bias is None else bias.new_empty(bias.shape)
    return x.new_empty(x.shape), weight.new_empty(weight.shape), grad_bias


class _Convolve(torch.autograd.Function):
    """Only the inputs are saved: the backward pass computes the sums again."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, boundaries: Tensor | None, silu: bool
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias, boundaries)
        ctx.silu = silu
        return causal_conv1d(x, weight, bias, boundaries, silu)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, boundaries = ctx.saved_tensors
        grad_x, grad_weight, grad_bias = causal_conv1d_backward(x, weight, bias, boundaries, ctx.silu, grad_y)
        return grad_x, grad_weight, None if bias is None else grad_bias, None, None

    @staticmethod
    def replay(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, boundaries: Tensor | None) -> Tensor:
        return reference.convolve(x, weight, bias, boundaries, ctx.silu)


convolve = differentiable("causal_conv1d", _Convolve, causal_conv1d)
