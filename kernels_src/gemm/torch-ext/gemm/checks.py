"""Argument checks, shared by the native path and the reference."""

import math
from typing import Any

import torch
from torch import Tensor

from . import native
from ._runtime import (
    FLOATS,
    NO_WORK,
    Obstacle,
    check_dtype,
    check_tensor,
    checked_once,
    needs_gradient,
    obstacle_to,
    read_values,
    show,
)

MAX_SIZE = 2**30  # kMaxSize in gemm.h
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8)

Labels = tuple[int, int, int]  # the weight's first label, the whole classifier's count, and the chunk size or 0


@checked_once
def check_product(
    a: Tensor, b: Tensor, out: Tensor | None, alpha: float, beta: float, out_dtype: torch.dtype | None
) -> Obstacle:
    _check_axes("a", a, "m", "k")
    _check_axes("b", b, "k", "n")
    _check_factor_dtypes("a and b", a, b)
    check_tensor("b", b, (a.shape[1], b.shape[1]), a, "pass a weight that is stored as [out, in] as `weight.T`")
    _check_number("alpha", alpha)
    _check_number("beta", beta)
    if out is None:
        if beta != 0:
            raise ValueError(f"expected an `out` for beta={beta} to scale, got none; pass it or leave beta at 0")
        if out_dtype not in (None, a.dtype, torch.float32):
            raise TypeError(f"expected out_dtype as {a.dtype} like the factors, or torch.float32, got {out_dtype}")
    else:
        _check_axes("out", out, "m", "n")
        check_tensor("out", out, (a.shape[0], b.shape[1]), a, "it is not resized")
        check_dtype("out", out, (a.dtype, torch.float32))
        if out_dtype not in (None, out.dtype):
            raise TypeError(f"expected out in out_dtype, {out_dtype}, got {out.dtype}; leave out_dtype out")
    return _obstacle(a, b, out)


def check_writable(a: Tensor, b: Tensor, out: Tensor) -> None:
    rows, cols = out.shape
    if out.numel() and ((rows > 1 and out.stride(0) == 0) or (cols > 1 and out.stride(1) == 0)):
        raise ValueError("expected out with memory for each element, got an expanded view; clone it")
    if needs_gradient(a, b, out):
        raise ValueError("gemm has no gradient with `out`, and an operand requires one; drop `out` or use no_grad()")


@checked_once
def check_classifier(
    x: Tensor,
    weight: Tensor,
    positives: Tensor,
    bias: Tensor | None,
    first_label: int,
    num_labels: int | None,
    chunk_size: int | None,
) -> tuple[Obstacle, Labels]:
    _check_axes("x", x, "rows", "width")
    _check_axes("weight", weight, "labels", "width")
    _check_factor_dtypes("x and weight", x, weight)
    check_tensor("weight", weight, (weight.shape[0], x.shape[1]), x, "it has one row a label, as in nn.Linear")
    _check_axes("positives", positives, "rows", "most")
    advice = "list each row's label ids and pad with -1, instead of giving a matrix of targets"
    check_dtype("positives", positives, _INTEGERS, advice)
    check_tensor("positives", positives, (x.shape[0], positives.shape[1]), x, "give one row of ids a row of x")
    if bias is not None:
        _check_axes("bias", bias, "labels")
        check_tensor("bias", bias, (weight.shape[0],), x, "it has one value a row of weight")
        check_dtype("bias", bias, (x.dtype, torch.float32))
    num_labels = weight.shape[0] if num_labels is None else num_labels
    _check_labels(weight.shape[0], first_label, num_labels, chunk_size)
    return _obstacle(x, weight, positives, bias), (first_label, num_labels, chunk_size or 0)


def check_ids(positives: Tensor, num_labels: int) -> None:
    """Only where the values can be read without a wait. In a compiled graph, the CPU kernel checks them itself."""
    if torch.compiler.is_compiling() or not positives.is_cpu:
        return
    wrong = (positives < -1) | (positives >= num_labels)
    if read_values(wrong.any()):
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
        check_tensor("lr", lr, (), weight, "give one rate")
    else:
        _check_rate("lr", lr)
    _check_rate("weight_decay", weight_decay)
    if isinstance(seed, Tensor):
        check_tensor("seed", seed, (), weight, "give one seed")
        check_dtype("seed", seed, [torch.int64])
    elif seed is not None and not (isinstance(seed, int) and -(2**63) <= seed < 2**63):
        raise TypeError(f"expected seed as a 64-bit integer, a tensor of one or None, got {seed!r}")


def _obstacle(first: Tensor, second: Tensor, *others: Tensor | None) -> Obstacle:
    return NO_WORK if first.numel() == 0 or second.numel() == 0 else obstacle_to(native.DTYPES, first, second, *others)


def _check_axes(name: str, tensor: Tensor, *axes: str) -> None:
    check_tensor(name, tensor, axes)
    if tensor.layout != torch.strided:
        raise TypeError(f"expected {name} as a dense tensor {show(axes)}, got {tensor.layout}; convert it")
    if any(size > MAX_SIZE for size in tensor.shape):
        raise ValueError(f"expected the sizes of {name} to be at most {MAX_SIZE}, got {show(tensor.shape)}; split it")


def _check_factor_dtypes(names: str, first: Tensor, second: Tensor) -> None:
    if first.dtype not in FLOATS or second.dtype != first.dtype:
        raise TypeError(
            f"expected {names} in one floating-point dtype, got {first.dtype} and {second.dtype}; cast or use autocast"
        )


def _check_labels(labels: int, first_label: int, num_labels: int, chunk_size: int | None) -> None:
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


def _check_number(name: str, value: Any) -> None:
    if not isinstance(value, (int, float)):
        raise TypeError(f"expected {name} as a number, got {type(value).__name__}")


def _check_rate(name: str, value: float) -> None:
    _check_number(name, value)
    if not 0 <= value < math.inf:
        raise ValueError(f"expected a finite {name} of at least 0, got {value}")
