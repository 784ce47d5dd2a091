"""The ops of the `rowwise` kernel. `make ops` writes this file from that kernel's package."""

import torch
from torch import Tensor

from ._dispatch import forwarded


@forwarded("rowwise")
def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` over the last axis, with the biased variance.

    Args:
        x: [..., width].
        weight, bias: [width], or None. Their dtype may differ from that of `x`.

    Returns:
        A contiguous tensor like `x`. Under autocast on CUDA it is fp32, as torch's is.
    """


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`torch.matmul`: on a plain product, torch's BLAS is already at the hardware's limit. No kernel is loaded."""
    return torch.matmul(a, b)


@forwarded("rowwise")
def relu(x: Tensor) -> Tensor:
    """`max(x, 0)`, as a contiguous tensor. NaN stays NaN, as in torch."""


@forwarded("rowwise")
def softmax(x: Tensor) -> Tensor:
    """`exp(x) / sum(exp(x))` over the last axis. A row with NaN or +inf, or of only -inf, gives NaN, as in torch.

    Returns:
        A contiguous tensor like `x`. Under autocast on CUDA it is fp32, as torch's is.
    """
