"""The change of layout between [experts, in, out] and [experts, out, in]."""

from typing import Any

import torch
from torch import Tensor

from . import native, reference
from ._ops import ops
from .checks import check_rank
from .fallback import report_fallback

_MAX_ELEMENT_SIZE = 8


class _Transpose(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        out: Tensor = ops.transpose(weight)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return transpose_experts(grad)


def transpose_experts(weight: Tensor) -> Tensor:
    """A new contiguous tensor with the last two axes swapped, bit for bit: [E, in, out] -> [E, out, in]."""
    check_rank("weight", weight, 3, "[experts, in, out]")
    if native.DEVICE_TYPE is None:
        return reference.transpose_experts(weight)
    obstacle = native.device_obstacle(weight.device.type)
    if obstacle is None and weight.element_size() > _MAX_ELEMENT_SIZE:
        obstacle = f"the kernels move elements of at most {_MAX_ELEMENT_SIZE} bytes, got {weight.dtype}"
    if obstacle is not None:
        report_fallback("transpose_experts", obstacle)
        return reference.transpose_experts(weight)
    tracked = weight.requires_grad and torch.is_grad_enabled()
    out: Tensor = _Transpose.apply(weight) if tracked else ops.transpose(weight)
    return out
