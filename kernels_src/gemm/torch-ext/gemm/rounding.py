"""Stochastic rounding in plain PyTorch, with the bits of the kernels' rounding.h. Words are held in int64."""

import torch
from torch import Tensor

BIAS_COLUMN = 2**30
_GOLDEN_STEP = 0x9E3779B9
_WORD = 2**32 - 1


def _times(words: Tensor, constant: int) -> Tensor:
    """Modulo 2^32. The constant is taken as negative, so that the product fits."""
    return words * (constant - 2**32) & _WORD


def _mix(words: Tensor) -> Tensor:
    words = words & _WORD
    words = _times(words ^ words >> 16, 0x85EBCA6B)
    words = _times(words ^ words >> 13, 0xC2B2AE35)
    return words ^ words >> 16


def noise(seed: Tensor, rows: Tensor, cols: Tensor) -> Tensor:
    """Integers in [0, 65536) for the elements in these rows and columns of the whole matrix."""
    key = _mix(_mix((seed >> 32) + _GOLDEN_STEP) + (seed & _WORD))
    keys = _mix(key + _times(rows, _GOLDEN_STEP))
    pairs = _mix(keys[:, None] + _times(cols // 2, _GOLDEN_STEP))
    return (pairs >> cols % 2 * 16 & 0xFFFF).int()


def _carried(size: Tensor, digits: int, share: Tensor) -> Tensor:
    """Adds a share of the last of so many digits, and cuts off the rest. Torch 2.11 can't vmap a view of bits."""
    step = torch.exp2(torch.frexp(size).exponent.clamp(min=-125).float() - digits)
    whole = (size / step).floor()
    return (whole + (size / step - whole + share >= 1)) * step


def round_stochastically(values: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """Each fp32 value becomes one of its two neighbours in a 16-bit dtype, so that the mean is exact."""
    size = values.abs()
    if dtype == torch.bfloat16:
        rounded = _carried(size, 8, noise.float() / 2**16)
    else:
        lift = torch.where(size < 2**-14, 2**-14, 0.0).float()  # moves subnormals to a binade of the same spacing
        rounded = _carried(size + lift, 11, (noise >> 3).float() / 2**13) - lift
    return torch.where(values.isnan(), values, rounded.copysign(values)).to(dtype)
