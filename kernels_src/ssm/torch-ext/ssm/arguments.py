"""What every scan does with its arguments: checks, autocast, and whether a gradient is needed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_AUTOCAST_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_FLOAT_DTYPES = (*_AUTOCAST_DTYPES, torch.float64)


def check_axes(name: str, tensor: object, axes: tuple[str, ...]) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected {name} as a tensor {show(axes)}, got {type(tensor).__name__}")
    if tensor.dim() != len(axes):
        raise ValueError(f"expected {name} of shape {show(axes)}, got {show(tensor.shape)}; reshape it")


def check_floats(name: str, tensor: object, shape: tuple[int, ...], device: torch.device) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected {name} as a tensor {show(shape)}, got {type(tensor).__name__}")
    if tensor.shape != shape:
        raise ValueError(f"expected {name} of shape {show(shape)}, got {show(tensor.shape)}; reshape or expand it")
    if tensor.dtype not in _FLOAT_DTYPES:
        raise TypeError(f"expected {name} in float32, bfloat16, float16 or float64, got {tensor.dtype}; cast it")
    if tensor.device != device:
        raise ValueError(f"expected {name} on {device}, got {tensor.device}; move it there")


def show(shape: Sequence[int | str]) -> str:
    return f"[{', '.join(str(size) for size in shape)}]"


def autocast_dtype(device_type: str) -> torch.dtype | None:
    enabled = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if enabled else None


def cast(tensor: Any, dtype: torch.dtype) -> Any:
    return tensor.to(dtype) if isinstance(tensor, Tensor) and tensor.dtype in _AUTOCAST_DTYPES else tensor


def needs_gradient(tensors: tuple[Tensor | None, ...]) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
