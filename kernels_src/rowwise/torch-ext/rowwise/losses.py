"""Cross-entropy on logits. decoder.h says what the native ops compute."""

from typing import Any

import torch
from torch import Tensor

from ._runtime import Obstacle, check_floats, checked_once, differentiable, native_op, obstacle_to, runs_natively
from ._runtime.losses import LossArguments, check_label_values, check_labels, loss_arguments
from ._runtime.losses import token_losses as reference
from .norms import obstacle_among


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    scale: float = 1.0,
    cap: float | None = None,
) -> Tensor:
    """Torch's `cross_entropy` of `logits.float()`, without that copy. The classes are the last axis.

    Args:
        logits: [..., classes].
        labels: [...] of integers.
        ignore_index: the label of tokens that have no loss. Their logits are not read.
        reduction: "mean" over the other tokens, "sum", or "none" for each token's loss.
        label_smoothing: as in torch.
        scale: what the logits are multiplied by.
        cap: if given, the scaled logits `z` become `cap * tanh(z / cap)`.

    Returns:
        The loss in fp32: a scalar, or like `labels`. On a GPU, a label outside the classes makes it NaN.
    """
    obstacle, loss = _check(logits, labels, ignore_index, reduction, label_smoothing, scale, cap)
    ids = labels if labels.dtype == torch.int64 else labels.long()
    if logits.ndim != 2:
        logits, ids = logits.reshape(labels.numel(), logits.shape[-1]), ids.reshape(-1)
    if runs_natively("cross_entropy", obstacle):
        try:
            losses = _losses(logits, ids, loss)
        except RuntimeError:  # the CPU kernel checks the labels in far less time, but can't raise a ValueError
            check_label_values(ids, logits.shape[1], ignore_index)
            raise
    else:
        check_label_values(ids, logits.shape[1], ignore_index)
        losses = reference(logits, ids, loss)
    if reduction == "none":
        return losses.view(labels.shape)
    # The mean over no token is NaN. Its infinite gradient reaches only ignored tokens, which pass none on.
    return losses.sum() / (ids != ignore_index).sum() if reduction == "mean" else losses.sum()


@checked_once
def _check(logits: Tensor, labels: Tensor, *options: Any) -> tuple[Obstacle, LossArguments]:
    check_floats("logits", logits, None)
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"expected logits of shape [..., classes] with at least one class, got {list(logits.shape)}")
    check_labels(labels, logits)
    return obstacle_among(logits) or obstacle_to(None, labels), loss_arguments(*options)


@native_op
def _cross_entropy(logits: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens = logits.shape[0]
    return logits.new_empty(tokens, dtype=torch.float32), logits.new_empty(tokens, 2, dtype=torch.float32)


@native_op
def _cross_entropy_backward(grad_losses: Tensor, normalizers: Tensor, logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, loss: LossArguments) -> Tensor:
        losses, normalizers = _cross_entropy(logits, labels, *loss)
        ctx.save_for_backward(logits, labels, normalizers)
        ctx.loss = loss
        return losses

    @staticmethod
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor, None, None]:
        logits, labels, normalizers = ctx.saved_tensors
        return _cross_entropy_backward(grad_losses, normalizers, logits, labels, *ctx.loss), None, None

    @staticmethod
    def replay(ctx: Any, logits: Tensor, labels: Tensor, _: Tensor) -> Tensor:
        return reference(logits, labels, ctx.loss)


_losses = differentiable(
    "cross_entropy", _Losses, lambda logits, labels, loss: _cross_entropy(logits, labels, *loss)[0]
)
