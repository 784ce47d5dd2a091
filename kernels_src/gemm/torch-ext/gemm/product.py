"""The matrix product: checks its arguments and picks the way to run them."""

from typing import Any

import torch
from torch import Tensor

from . import native, reference
from ._runtime import autocast, differentiable, mark_written, runs_natively
from .checks import check_product, check_writable

_LARGE_RESULT = 2**21  # from this many elements on, cuBLAS has enough tiles not to split its sums


def gemm(
    a: Tensor,
    b: Tensor,
    out: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    sigmoid: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`alpha * a @ b + beta * out`, or the sigmoid of that, summed in fp32 and rounded once.

    Args:
        a: [m, k]. Row-major and column-major operands are used where they lie, at any size and alignment.
        b: [k, n], in the dtype of `a`.
        out: [m, n], in that dtype or fp32. It is updated in place, and not read if `beta` is 0. There is no gradient
            with it.
        out_dtype: torch.float32 for a result in that, instead of the factors' dtype.

    Returns:
        [m, n], which is `out` if that was given.
    """
    if out is None:  # as in torch, autocast leaves calls with `out` alone
        a, b = autocast(a, b)
    obstacle = check_product(a, b, out, alpha, beta, out_dtype)
    dtype = (out_dtype or a.dtype) if out is None else out.dtype
    if out is not None:
        check_writable(a, b, out)
    elif alpha == 1 and not sigmoid and dtype == a.dtype and _suits_cublas(a, b):
        return a @ b

    if not runs_natively("gemm", obstacle):
        return reference.gemm(a, b, out, alpha=alpha, beta=beta, sigmoid=sigmoid, out_dtype=dtype)
    if out is None:
        return _product(a, b, alpha, sigmoid, dtype != a.dtype)
    mark_written(out)
    native.product_into(a, b, out, alpha, beta, sigmoid)
    return out


def _suits_cublas(a: Tensor, b: Tensor) -> bool:
    """Whether cuBLAS runs a plain product of these factors at the hardware's limit, with its sums in fp32."""
    if not a.is_cuda or a.element_size() > 2:
        return a.is_cuda
    lengths = (*a.shape, b.shape[1], max(a.stride()), max(b.stride()))
    return a.shape[0] * b.shape[1] >= _LARGE_RESULT and all(length % 8 == 0 for length in lengths)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, alpha: float, sigmoid: bool, to_float: bool) -> Tensor:
        out = native.product(a, b, alpha, sigmoid, to_float)
        ctx.save_for_backward(a, b, out if sigmoid else None)
        ctx.alpha, ctx.dtype = alpha, out.dtype
        ctx.transposed = a.stride(1) != 1, b.stride(1) != 1  # Dynamo can't read strides in a backward pass
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b, out = ctx.saved_tensors
        grad = (grad if out is None else torch.ops.aten.sigmoid_backward(grad, out)).to(a.dtype)
        grad_a = _gradient(grad, b.T, ctx.alpha, ctx.transposed[0]) if ctx.needs_input_grad[0] else None
        grad_b = _gradient(a.T, grad, ctx.alpha, ctx.transposed[1]) if ctx.needs_input_grad[1] else None
        return grad_a, grad_b, None, None, None

    @staticmethod
    def replay(ctx: Any, a: Tensor, b: Tensor, out: Tensor | None) -> Tensor:
        return reference.gemm(a, b, None, alpha=ctx.alpha, beta=0, sigmoid=out is not None, out_dtype=ctx.dtype)


_product = differentiable("gemm", _Product, native.product)


def _gradient(left: Tensor, right: Tensor, alpha: float, transposed: bool) -> Tensor:
    """The product in its factor's own memory layout, so that autograd need not copy it."""
    if transposed:
        return _gradient(right.T, left.T, alpha, False).T
    return native.product(left, right, alpha, False, False)
