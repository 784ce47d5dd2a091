"""What the two cross-entropy ops share: their options, their labels and the formula."""

import math

import torch
from torch import Tensor

from .checks import check_dtype, check_tensor
from .tracing import read_values

# ignore_index, label_smoothing, scale and the cap or 0: the loss as the native ops take it.
LossArguments = tuple[int, float, float, float]
_REDUCTIONS = ("mean", "sum", "none")


def loss_arguments(
    ignore_index: int, reduction: str, label_smoothing: float, scale: float, cap: float | None
) -> LossArguments:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"expected a reduction among {_REDUCTIONS}, got {reduction!r}")
    if not isinstance(ignore_index, int) or not -(2**63) <= ignore_index < 2**63:
        raise TypeError(f"expected ignore_index as a 64-bit integer, got {ignore_index!r}")
    for name, number in (("label_smoothing", label_smoothing), ("scale", scale), ("cap", 1 if cap is None else cap)):
        if not isinstance(number, (int, float)):
            raise TypeError(f"expected {name} as a number, got {type(number).__name__}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"expected label_smoothing from 0 to 1, got {label_smoothing}")
    if not (-math.inf < scale < math.inf and (cap is None or 0 < cap < math.inf)):
        raise ValueError(f"expected a finite scale, and a positive, finite cap or None, got {scale} and {cap}")
    return ignore_index, float(label_smoothing), float(scale), float(cap or 0)


def check_labels(labels: Tensor, rows: Tensor) -> None:
    check_tensor("labels", labels, rows.shape[:-1], rows, "give one label for each token")
    check_dtype("labels", labels, (torch.int64, torch.int32), "give the classes' ids")


def check_label_values(labels: Tensor, classes: int, ignore_index: int) -> None:
    """Only where they can be read without a wait. In a compiled graph, the CPU kernels check them themselves."""
    if labels.is_cpu and not torch.compiler.is_compiling():
        wrong = ((labels < 0) | (labels >= classes)) & (labels != ignore_index)
        if read_values(wrong.any()):
            raise ValueError(
                f"expected labels from 0 to {classes - 1}, or {ignore_index} for a token to ignore, "
                f"got {labels[wrong][0]}"
            )


def token_losses(logits: Tensor, labels: Tensor, loss: LossArguments) -> Tensor:
    """[T, V], [T] -> [T], in fp32 or float64."""
    ignore_index, smoothing, scale, cap = loss
    counted, known = labels != ignore_index, (labels >= 0) & (labels < logits.shape[-1])
    z = scale * logits.to(torch.promote_types(logits.dtype, torch.float32)).where(counted[:, None], 0)
    surprises = -(cap * torch.tanh(z / cap) if cap else z).log_softmax(-1)
    losses = surprises.gather(-1, labels.where(known, 0)[:, None])[:, 0]
    if smoothing:
        losses = (1 - smoothing) * losses + smoothing * surprises.mean(-1)
    return losses * torch.where(counted, torch.where(known, 1.0, math.nan), 0.0)
