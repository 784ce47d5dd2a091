"""A step along a residual stream that stays in fp32 between layers of 16 bits, for inference. It has no gradient."""

from typing import Any

import torch
from torch import Tensor

from ._runtime import DEVICE_TYPE, is_transformed, native_op, needs_gradient, obstacle_to

_MOST_WIDTH = 8192  # as in decoder.h


def wide_residual(residual: Tensor, branch: Tensor | None, weight: Tensor | None, eps: float = 0.0) -> Any:
    """The sum `residual + branch` in fp32, and its RMS norm in the dtype of `weight`, in one launch.

    Either of `branch` and `weight` may be None. Returns that pair, or None if torch has to compute it.
    """
    narrow = [one for one in (branch, weight) if one is not None]
    if DEVICE_TYPE is None or needs_gradient(residual, *narrow) or is_transformed() or residual.numel() == 0:
        return None
    if obstacle_to([torch.float32], residual, *narrow) or residual.shape[-1] % 8 or residual.shape[-1] > _MOST_WIDTH:
        return None
    if {one.dtype for one in narrow} not in ({torch.bfloat16}, {torch.float16}):
        return None
    if branch is not None and branch.shape != residual.shape:
        return None
    total, normed = _wide_residual(residual, branch, weight, eps)
    return residual if total is None else total, normed


@native_op
def _wide_residual(residual: Tensor, branch: Tensor | None, weight: Tensor | None, eps: float) -> tuple[Any, Any]:
    total = None if branch is None else residual.new_empty(residual.shape)
    return total, None if weight is None else weight.new_empty(residual.shape)
