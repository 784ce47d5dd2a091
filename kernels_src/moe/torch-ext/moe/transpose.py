"""The change of layout between [experts, in, out] and [experts, out, in]."""

from typing import Any

import torch
from torch import Tensor

from . import native, reference
from ._runtime import check_tensor, differentiable, obstacle_to, runs_natively

_MAX_ELEMENT_SIZE = 8


def transpose_experts(weight: Tensor) -> Tensor:
    """A new contiguous tensor with the last two axes swapped, bit for bit: [E, in, out] -> [E, out, in]."""
    check_tensor("weight", weight, ("experts", "in", "out"))
    obstacle = obstacle_to(None, weight)
    if obstacle is None and weight.element_size() > _MAX_ELEMENT_SIZE:
        obstacle = f"the kernels move elements of at most {_MAX_ELEMENT_SIZE} bytes, got {weight.dtype}"
    return _transpose(weight) if runs_natively("transpose_experts", obstacle) else reference.transpose_experts(weight)


class _Transpose(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return native.transpose(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return native.transpose(grad)

    @staticmethod
    def plain_backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.transpose(1, 2)


_transpose = differentiable("transpose_experts", _Transpose, native.transpose)
