"""The ops of the `rowwise` kernel. Each call goes to the build for its tensors' device."""

import torch
from torch import Tensor

from ._dispatch import kernel_of


def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` over the last axis, with the biased variance.

    Args:
        x: [..., width].
        weight, bias: [width], or None. Their dtype may differ from that of `x`.

    Returns:
        A contiguous tensor like `x`. Under autocast on CUDA it is fp32, as torch's is.
    """
    out: Tensor = kernel_of("rowwise", "x", x).layer_norm(x, weight, bias, eps)
    return out


def softmax(x: Tensor) -> Tensor:
    """`exp(x) / sum(exp(x))` over the last axis. A row with NaN or +inf, or of only -inf, gives NaN, as in torch.

    Returns:
        A contiguous tensor like `x`. Under autocast on CUDA it is fp32, as torch's is.
    """
    out: Tensor = kernel_of("rowwise", "x", x).softmax(x)
    return out


def relu(x: Tensor) -> Tensor:
    """`max(x, 0)`, as a contiguous tensor. NaN stays NaN, as in torch."""
    out: Tensor = kernel_of("rowwise", "x", x).relu(x)
    return out


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`torch.matmul`: on a plain product, torch's BLAS is already at the hardware's limit. No kernel is loaded."""
    return torch.matmul(a, b)
