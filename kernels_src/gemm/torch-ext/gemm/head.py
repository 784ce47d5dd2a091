"""A language model's head with its cross-entropy. head.h says how the kernels go about it."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import checkpoint

from . import native
from ._runtime import (
    NO_WORK,
    Obstacle,
    autocast,
    check_dtype,
    check_floats,
    check_tensor,
    checked_once,
    differentiable,
    is_transformed,
    obstacle_to,
    runs_natively,
    without_autocast,
)
from ._runtime.losses import LossArguments, check_label_values, check_labels, loss_arguments, token_losses
from .checks import MAX_SIZE
from .reference import split_scale

# On a GPU, fewer tokens would leave multiprocessors idle in the product for x's gradient.
_CUDA_CHUNK, _CPU_CHUNK, _MOST_CHUNK_LOGITS = 2048, 512, 2**29
_MOST_NARROW_CHUNKS = 8  # up to here, rounding the weight's gradient after each chunk costs less than one more bit


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    scale: float = 1.0,
    cap: float | None = None,
    chunk_size: int | None = None,
) -> Tensor:
    """`cross_entropy(x @ weight.T + bias, labels)`, which holds the logits of only one chunk of tokens at a time.

    Ignored tokens, and a weight that needs no gradient, cost no work. Gradients are mostly computed at once, together
    with the loss, so evaluate under `torch.no_grad()`.

    Args:
        x: [..., width].
        weight: [classes, width], in the dtype of `x`.
        labels: [...] of integers.
        bias: [classes], or None.
        ignore_index: the label of tokens that have no loss.
        reduction: "mean" over the other tokens, "sum", or "none" for each token's loss. Without smoothing, that is
            minus its label's log-probability.
        label_smoothing: as in `torch.nn.functional.cross_entropy`.
        scale: what the logits are multiplied by.
        cap: if given, the scaled logits `z` become `cap * tanh(z / cap)`.
        chunk_size: how many tokens' logits to hold. By default 2048 on a GPU and 512 on the CPU, or fewer where they
            would be over 2^29 logits.

    Returns:
        The loss in fp32: a scalar, or like `labels`. On a GPU, a label outside the classes makes it NaN.
    """
    x, weight, bias = autocast(x, weight, bias)
    obstacle, loss, chunk = _check(
        x, weight, labels, bias, ignore_index, reduction, label_smoothing, scale, cap, chunk_size
    )
    check_label_values(labels, weight.shape[0], ignore_index)
    rows, ids = x.reshape(labels.numel(), x.shape[-1]), labels.reshape(-1).long()
    run = _loss if runs_natively("linear_cross_entropy", obstacle) else reference
    result = run(rows, weight, bias if bias is None else bias.to(x.dtype), ids, loss, chunk, reduction == "none")
    if reduction == "none":
        return result.view(labels.shape)
    return _mean(result, (ids != ignore_index).sum()) if reduction == "mean" else result


def _mean(total: Tensor, count: Tensor) -> Tensor:
    """As in torch, the mean over no token is NaN and has a gradient of zero."""
    return (total / count.clamp_min(1)).where(count > 0, math.nan)


@checked_once
def _check(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    scale: float,
    cap: float | None,
    chunk_size: int | None,
) -> tuple[Obstacle, LossArguments, int]:
    check_floats("x", x, None)
    if x.ndim == 0:
        raise ValueError("expected x of shape [..., width], got a scalar")
    check_tensor("weight", weight, ("classes", x.shape[-1]), x, "pass it as nn.Linear stores it")
    check_dtype("weight", weight, (x.dtype,), "cast it like x, or use autocast")
    check_labels(labels, x)
    classes = weight.shape[0]
    if bias is not None:
        check_floats("bias", bias, (classes,), x)
    if not 0 < classes <= MAX_SIZE or max(labels.numel(), x.shape[-1]) > MAX_SIZE:
        raise ValueError(
            f"expected 1 to 2^30 classes, and at most 2^30 tokens and features, got {classes}, {labels.numel()} and "
            f"{x.shape[-1]}"
        )
    if chunk_size is None:
        chunk_size = max(1, min(_CPU_CHUNK if x.is_cpu else _CUDA_CHUNK, _MOST_CHUNK_LOGITS // classes))
    elif not isinstance(chunk_size, int) or chunk_size < 1:
        raise ValueError(f"expected chunk_size as a positive integer or None, got {chunk_size!r}")
    obstacle = obstacle_to(native.DTYPES, x, weight, labels, bias) or (None if x.numel() > 0 else NO_WORK)
    return obstacle, loss_arguments(ignore_index, reduction, label_smoothing, scale, cap), chunk_size


def reference(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, loss: LossArguments, chunk: int, by_token: bool
) -> Tensor:
    """The backward pass computes each chunk's logits again, unless a transform forbids that."""

    def losses_of(rows: Tensor, ids: Tensor) -> Tensor:
        with without_autocast(rows):
            return token_losses(F.linear(rows.where((ids != loss[0])[:, None], 0), weight, bias), ids, loss)

    chunks = list(zip(x.split(chunk), labels.split(chunk), strict=True))
    if len(chunks) > 1 and torch.is_grad_enabled() and not is_transformed():
        losses = torch.cat(
            [checkpoint(losses_of, *one, use_reentrant=False, preserve_rng_state=False) for one in chunks]
        )
    else:
        losses = torch.cat([losses_of(*one) for one in chunks])
    return losses if by_token else losses.sum()


def _run(
    operands: tuple[Any, ...], token_scale: Tensor | None, loss: LossArguments, chunk: int, wanted: tuple[bool, ...]
) -> tuple[Tensor, Any]:
    """The losses and the gradients. fp16 can't hold the weight's before the caller's factor is known."""
    x = operands[0]
    narrow = x.dtype == torch.bfloat16 and bool(x.shape[0] <= _MOST_NARROW_CHUNKS * chunk)
    losses, *grads = native.head_loss(*operands, token_scale, *loss, chunk, narrow, *wanted)
    return losses, tuple(grads)


def _without_gradient(*arguments: Any) -> Tensor:
    *operands, loss, chunk, by_token = arguments
    losses, _ = _run(tuple(operands), None, loss, chunk, (False, False, False))
    return losses if by_token else losses.sum()


def _scaled(grad: Tensor | None, factor: Tensor, dtype: torch.dtype) -> Tensor | None:
    """In place, except under Dynamo, which may keep the gradient for another backward pass."""
    if grad is None:
        return None
    if is_dynamo_compiling():
        return (grad.float() * factor).to(dtype)
    if grad.dtype == torch.float32:
        return grad.mul_(factor).to(dtype)
    native.rescale(grad, factor)
    return grad


class _Loss(torch.autograd.Function):
    """The forward pass computes the gradients too, unless those of the parameters depend on each token's factor."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *operands, loss, chunk, by_token = arguments
        wanted = tuple(operand is not None and operand.requires_grad for operand in operands[:3])
        is_early = not (by_token and any(wanted[1:]))
        losses, grads = _run(tuple(operands), None, loss, chunk, wanted if is_early else (False, False, False))
        ctx.save_for_backward(*operands)
        ctx.options, ctx.wanted, ctx.is_early = (loss, chunk, by_token), wanted, is_early
        ctx.grads = grads if is_early else None
        return losses if by_token else losses.sum()

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        operands, (loss, chunk, by_token), grads = ctx.saved_tensors, ctx.options, ctx.grads
        token_scale = None
        if by_token:
            factor = factor.where(operands[3] != loss[0], 0)
            factor, token_scale = (factor[:, None], None) if ctx.is_early else split_scale(factor)
        else:  # A sum over no token may have been divided by their count.
            factor = factor.where((operands[3] != loss[0]).any(), 0)
        if grads is None:
            _, grads = _run(operands, token_scale, loss, chunk, ctx.wanted)
        if not is_dynamo_compiling():
            ctx.grads = None  # they are handed on, so a retained graph computes them again
        return *(_scaled(grad, factor, operands[0].dtype) for grad in grads), None, None, None, None

    @staticmethod
    def replay(ctx: Any, *operands: Any) -> Tensor:
        return reference(*operands, *ctx.options)


_loss = differentiable("linear_cross_entropy", _Loss, _without_gradient)
