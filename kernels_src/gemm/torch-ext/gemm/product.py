"""The matrix product: checks its arguments and picks the way to run them."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import native, reference
from ._ops import ops
from .checks import autocast, check_axes, check_gemm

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
    """`alpha * a @ b + beta * out`, or its sigmoid, summed in fp32 and rounded once: [m, k], [k, n] -> [m, n]."""
    check_axes("a", a, "m", "k")
    check_axes("b", b, "k", "n")
    if out is None:  # as in torch, autocast leaves calls with `out` alone
        a, b = autocast(a, b)
    check_gemm(a, b, out, alpha, beta, out_dtype)
    dtype = (out_dtype or a.dtype) if out is None else out.dtype

    if out is None and alpha == 1 and not sigmoid and dtype == a.dtype and _suits_cublas(a, b):
        return a @ b
    if not native.takes("gemm", a, b):
        return reference.gemm(a, b, out, alpha=alpha, beta=beta, sigmoid=sigmoid, out_dtype=dtype)
    if out is not None:
        if not torch.compiler.is_compiling():
            torch.autograd.graph.increment_version(out)
        ops.product_into.default(a, b, out, alpha, beta, sigmoid)
        return out
    differentiable = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    if differentiable and b is a:
        b = b.view_as(b)  # Dynamo refuses a node that gets one tensor twice
    result: Tensor = (_Product.apply if differentiable else ops.product.default)(a, b, alpha, sigmoid, dtype != a.dtype)
    return result


def _suits_cublas(a: Tensor, b: Tensor) -> bool:
    """Whether cuBLAS runs a plain product of these factors at the hardware's limit, with its sums in fp32."""
    if not a.is_cuda or a.element_size() > 2:
        return a.is_cuda
    lengths = (*a.shape, b.shape[1], max(a.stride()), max(b.stride()))
    return a.shape[0] * b.shape[1] >= _LARGE_RESULT and all(length % 8 == 0 for length in lengths)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, alpha: float, sigmoid: bool, to_float: bool) -> Tensor:
        out: Tensor = ops.product(a, b, alpha, sigmoid, to_float)
        ctx.save_for_backward(a, b, out if sigmoid else None)
        ctx.alpha, ctx.transposed = alpha, (a.stride(1) != 1, b.stride(1) != 1)  # Dynamo can't read them in a backward
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b, out = ctx.saved_tensors
        grad = (grad if out is None else torch.ops.aten.sigmoid_backward(grad, out)).to(a.dtype)
        grad_a = _gradient(grad, b.T, ctx.alpha, ctx.transposed[0]) if ctx.needs_input_grad[0] else None
        grad_b = _gradient(a.T, grad, ctx.alpha, ctx.transposed[1]) if ctx.needs_input_grad[1] else None
        return grad_a, grad_b, None, None, None


def _gradient(left: Tensor, right: Tensor, alpha: float, transposed: bool) -> Tensor:
    """The product in its factor's own memory layout, so that autograd need not copy it."""
    if transposed:
        return _gradient(right.T, left.T, alpha, False).T
    grad: Tensor = ops.product(left, right, alpha, False, False)
    return grad
