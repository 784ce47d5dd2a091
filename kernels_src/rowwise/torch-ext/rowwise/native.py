"""The native ops, each given by the shapes of its results, and their limits. rowwise.h says what they compute."""

import torch
from torch import Tensor

from ._runtime import DEVICE_TYPE, KERNEL_FLOATS, native_op

DTYPES = KERNEL_FLOATS
MAX_WIDTH = 2**30  # kMaxWidth in rowwise.h
_MASK_BLOCK = 512  # kMaskBlock in cpu/relu.h


@native_op
def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return x.new_empty(x.shape)


@native_op
def layer_norm_with_moments(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.numel() // x.shape[-1], 2, dtype=torch.float32)


@native_op
def layer_norm_input_grad(grad_out: Tensor, x: Tensor, moments: Tensor, weight: Tensor | None) -> Tensor:
    return x.new_empty(x.shape)


@native_op
def layer_norm_backward(grad_out: Tensor, x: Tensor, moments: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return x.new_empty(x.shape), weight.new_empty(weight.shape), weight.new_empty(weight.shape)


@native_op
def softmax(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


@native_op
def softmax_backward(grad_out: Tensor, out: Tensor) -> Tensor:
    return out.new_empty(out.shape)


@native_op
def relu(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


@native_op
def relu_backward(grad_out: Tensor, out: Tensor) -> Tensor:
    return out.new_empty(out.shape)


if DEVICE_TYPE == "cpu":

    @native_op
    def relu_with_mask(x: Tensor) -> tuple[Tensor, Tensor]:
        blocks = (x.numel() + _MASK_BLOCK - 1) // _MASK_BLOCK
        return x.new_empty(x.shape), x.new_empty(blocks, _MASK_BLOCK // 8, dtype=torch.uint8)

    @native_op
    def relu_backward_by_mask(grad_out: Tensor, mask: Tensor) -> Tensor:
        return grad_out.new_empty(grad_out.shape)
