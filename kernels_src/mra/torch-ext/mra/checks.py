"""Argument checks, shared by the native path and the reference."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from .blocks import BLOCK, MAX_BLOCKS, count_blocks
from .masks import refuse_pairs

MAX_LENGTH = MAX_BLOCKS * BLOCK
_FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_QKV_AXES = ("batch", "heads", "length", "dim")


def check_tensor(name: str, tensor: Tensor, shape: Sequence[int | str], first: Tensor | None = None) -> None:
    """An axis that is given by name may have any size. The device must be that of the op's first operand."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected {name} as a tensor {_show(shape)}, got {type(tensor).__name__}")
    if tensor.dim() != len(shape) or any(
        not isinstance(wanted, str) and wanted != size for wanted, size in zip(shape, tensor.shape, strict=True)
    ):
        raise ValueError(f"expected {name} of shape {_show(shape)}, got {_show(tensor.shape)}; reshape it")
    if first is not None and tensor.device != first.device:
        raise ValueError(f"expected {name} on {first.device}, got {tensor.device}; move it there")


def check_dtype(name: str, tensor: Tensor, first: Tensor | None = None) -> None:
    if tensor.dtype not in _FLOAT_DTYPES:
        raise TypeError(f"expected {name} in float32, bfloat16, float16 or float64, got {tensor.dtype}; cast it")
    if first is not None and tensor.dtype != first.dtype:
        raise TypeError(f"expected {name} in {first.dtype} like the first operand, got {tensor.dtype}; cast it")


def checked_count(name: str, count: int) -> int:
    if not isinstance(count, (int, torch.SymInt)):
        # A tensor would have to be read back from its device.
        if isinstance(count, Tensor) or not hasattr(count, "__index__"):
            raise TypeError(f"expected {name} as an int, got {type(count).__name__}")
        count = operator.index(count)
    if count < 0:
        raise ValueError(f"expected {name} of at least 0, got {count}")
    return count


def check_inputs(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    """A short forward pass takes about as long as its Python, so the usual case is told by few comparisons."""
    if not isinstance(q, Tensor) or q.dim() != len(_QKV_AXES):
        check_tensor("q", q, _QKV_AXES)
    check_dtype("q", q)
    shape, dtype, device = q.shape, q.dtype, q.device
    for name, tensor in (("k", k), ("v", v)):
        if not isinstance(tensor, Tensor) or tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
            check_tensor(name, tensor, shape, q)
            check_dtype(name, tensor, q)
    batch, _, length, dim = shape
    if mask is not None and (not isinstance(mask, Tensor) or mask.shape != (batch, length) or mask.device != device):
        refuse_pairs(mask, batch, length)
        check_tensor("mask", mask, (batch, length), q)
    if dim == 0:
        raise ValueError(f"expected a head size of at least 1, got q of shape {_show(shape)}")
    if length > MAX_LENGTH:
        raise ValueError(f"expected at most {MAX_LENGTH} positions, got {length}; split the sequence")


def check_selection(selection: Tensor, q: Tensor) -> None:
    blocks = count_blocks(q.shape[2])
    check_tensor("selection", selection, (*q.shape[:2], blocks, blocks), q)
    if selection.dtype != torch.bool:
        raise TypeError(f"expected selection in torch.bool, got {selection.dtype}; see mra_select_blocks")


def _show(shape: Sequence[int | str]) -> str:
    return f"[{', '.join(str(size) for size in shape)}]"
