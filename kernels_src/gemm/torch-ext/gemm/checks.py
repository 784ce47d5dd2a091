"""Argument checks and autocast's rule, shared by the native path and the reference."""

import math
from typing import Any

import torch
from torch import Tensor

MAX_SIZE = 2**30  # kMaxSize in gemm.h
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8)


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums are taken."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def is_autocast(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def autocast(*factors: Tensor) -> list[Tensor]:
    """Autocast's rule for a matrix product. Other dtypes are left for the checks to refuse."""
    if not is_autocast(factors[0]):
        return list(factors)
    dtype = torch.get_autocast_dtype(factors[0].device.type)
    return [factor.to(dtype) if factor.dtype in _FLOATS[:3] else factor for factor in factors]


def check_axes(name: str, tensor: Any, *axes: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected {name} as a tensor [{', '.join(axes)}], got {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise TypeError(f"expected {name} as a dense tensor [{', '.join(axes)}], got {tensor.layout}; convert it")
    if tensor.dim() != len(axes):
        raise ValueError(f"expected {name} of shape [{', '.join(axes)}], got {list(tensor.shape)}; reshape it")
    if any(size > MAX_SIZE for size in tensor.shape):
        raise ValueError(f"expected the sizes of {name} to be at most {MAX_SIZE}, got {list(tensor.shape)}; split it")


def _check_operand(name: str, tensor: Tensor, shape: tuple[int, ...], first: Tensor, advice: str) -> None:
    if tensor.shape != shape:
        raise ValueError(f"expected {name} of shape {list(shape)}, got {list(tensor.shape)}; {advice}")
    if tensor.device != first.device:
        raise ValueError(f"expected {name} on {first.device}, got {tensor.device}; move it there")


def _check_factor_dtypes(names: str, first: Tensor, second: Tensor) -> None:
    if first.dtype not in _FLOATS or second.dtype != first.dtype:
        raise TypeError(
            f"expected {names} in one floating-point dtype, got {first.dtype} and {second.dtype}; cast or use autocast"
        )


def _check_own_or_wide(name: str, dtype: torch.dtype, factor: Tensor) -> None:
    if dtype not in (factor.dtype, torch.float32):
        raise TypeError(f"expected {name} in {factor.dtype} like the factors, or in torch.float32, got {dtype}")


def _check_writable(name: str, tensor: Tensor) -> None:
    rows, cols = tensor.shape
    if tensor.numel() and ((rows > 1 and tensor.stride(0) == 0) or (cols > 1 and tensor.stride(1) == 0)):
        raise ValueError(f"expected {name} with memory for each element, got an expanded view; clone it")


def _check_number(name: str, value: Any) -> None:
    if not isinstance(value, (int, float)):
        raise TypeError(f"expected {name} as a number, got {type(value).__name__}")


def check_gemm(
    a: Tensor, b: Tensor, out: Tensor | None, alpha: float, beta: float, out_dtype: torch.dtype | None
) -> None:
    _check_factor_dtypes("a and b", a, b)
    _check_operand("b", b, (a.shape[1], b.shape[1]), a, "pass a weight that is stored as [out, in] as `weight.T`")
    _check_number("alpha", alpha)
    _check_number("beta", beta)
    if out is None:
        if beta != 0:
            raise ValueError(f"expected an `out` for beta={beta} to scale, got none; pass it or leave beta at 0")
        _check_own_or_wide("the result", out_dtype or a.dtype, a)
        return
    check_axes("out", out, "m", "n")
    _check_operand("out", out, (a.shape[0], b.shape[1]), a, "it is not resized")
    _check_own_or_wide("out", out.dtype, a)
    _check_writable("out", out)
    if out_dtype not in (None, out.dtype):
        raise TypeError(f"expected out in out_dtype, {out_dtype}, got {out.dtype}; leave out_dtype out")
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad or out.requires_grad):
        raise ValueError("gemm has no gradient with `out`, and an operand requires one; drop `out` or use no_grad()")


def check_classifier(x: Tensor, weight: Tensor, positives: Tensor, bias: Tensor | None) -> None:
    _check_factor_dtypes("x and weight", x, weight)
    _check_operand("weight", weight, (weight.shape[0], x.shape[1]), x, "it has one row a label, as in nn.Linear")
    check_axes("positives", positives, "rows", "most")
    if positives.dtype not in _INTEGERS:
        raise TypeError(
            f"expected signed integer label ids in positives, got {positives.dtype}; "
            "list each row's labels and pad with -1, instead of giving a matrix of targets"
        )
    _check_operand("positives", positives, (x.shape[0], positives.shape[1]), x, "give one row of ids a row of x")
    if bias is not None:
        check_axes("bias", bias, "labels")
        _check_operand("bias", bias, (weight.shape[0],), x, "it has one value a row of weight")
        _check_own_or_wide("bias", bias.dtype, x)


def check_labels(labels: int, first_label: int, num_labels: int, chunk_size: int | None) -> None:
    for name, value in (("first_label", first_label), ("num_labels", num_labels), ("chunk_size", chunk_size or 0)):
        if not isinstance(value, (int, torch.SymInt)):
            raise TypeError(f"expected {name} as an integer, got {type(value).__name__}")
    if not 0 <= first_label <= num_labels - labels or num_labels > MAX_SIZE:
        raise ValueError(
            f"expected the weight's {labels} labels, from first_label={first_label} on, among "
            f"num_labels={num_labels}, which may be up to {MAX_SIZE}; give both for a shard and neither otherwise"
        )
    if chunk_size is not None and not 1 <= chunk_size <= MAX_SIZE:
        raise ValueError(f"expected a chunk_size from 1 to {MAX_SIZE}, got {chunk_size}; or leave it out")


def check_ids(positives: Tensor, num_labels: int) -> None:
    """Only where the values can be read without a wait. In a compiled graph, the CPU kernel checks them itself."""
    if torch.compiler.is_compiling() or not positives.is_cpu or type(positives) is not Tensor:
        return
    wrong = (positives < -1) | (positives >= num_labels)
    if wrong.any():
        row, col = wrong.nonzero()[0].tolist()
        raise ValueError(
            f"expected label ids from 0 to {num_labels - 1} in positives, got {positives[row, col]} in row {row}; "
            "pad with -1"
        )


def check_reduction(reduction: str, *allowed: str) -> None:
    if reduction not in allowed:
        raise ValueError(f"expected a reduction among {allowed}, got {reduction!r}")


def check_update(weight: Tensor, bias: Tensor | None, lr: float | Tensor, weight_decay: float, seed: Any) -> None:
    labels, width = weight.shape
    if weight.numel() and ((width > 1 and weight.stride(1) != 1) or (labels > 1 and weight.stride(0) < width)):
        raise ValueError(f"expected a row-major weight to update, got strides {weight.stride()}; store it contiguously")
    if bias is not None and not bias.is_contiguous():
        raise ValueError(f"expected a contiguous bias to update, got stride {bias.stride(0)}; store it contiguously")
    if isinstance(lr, Tensor):
        _check_operand("lr", lr, (), weight, "give one rate")
    else:
        _check_rate("lr", lr)
    _check_rate("weight_decay", weight_decay)
    if isinstance(seed, Tensor):
        _check_operand("seed", seed, (), weight, "give one seed")
        if seed.dtype != torch.int64:
            raise TypeError(f"expected seed in torch.int64, got {seed.dtype}; cast it")
    elif seed is not None and not (isinstance(seed, int) and -(2**63) <= seed < 2**63):
        raise TypeError(f"expected seed as a 64-bit integer, a tensor of one or None, got {seed!r}")


def _check_rate(name: str, value: float) -> None:
    _check_number(name, value)
    if not 0 <= value < math.inf:
        raise ValueError(f"expected a finite {name} of at least 0, got {value}")
