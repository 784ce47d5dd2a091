"""A linear layer with binary cross-entropy: the loss with its gradients, and the fused training step."""

from typing import Any

import torch
from torch import Tensor

from . import checks, native, reference
from ._runtime import autocast, autocast_dtype, differentiable, is_transformed, mark_written, runs_natively
from .checks import Labels
from .finite import finite_step


def linear_bce(
    x: Tensor,
    weight: Tensor,
    positives: Tensor,
    bias: Tensor | None = None,
    *,
    reduction: str = "sum",
    first_label: int = 0,
    num_labels: int | None = None,
    chunk_size: int | None = None,
) -> Tensor:
    """The binary cross-entropy of the logits `x @ weight.T + bias`, which are never held whole.

    Args:
        x: [rows, width].
        weight: [labels, width], in the dtype of `x`.
        positives: [rows, most] ids of the labels whose target is 1, padded with -1. A repeated id counts once. An id
            out of range is an error on the CPU, and elsewhere makes its row's loss NaN.
        bias: [labels], in the dtype of `x` or fp32.
        reduction: "sum", "mean" over rows and labels, or "none" for each row's sum over the labels.
        first_label: for a shard of a classifier, the id of the weight's first row.
        num_labels: for a shard, the whole classifier's count. The shards' losses add up to the whole one.
        chunk_size: how many labels the backward pass takes at once. By default the device's kernel chooses.

    Returns:
        A number, or [rows] for "none", in fp32.
    """
    checks.check_reduction(reduction, "sum", "mean", "none")
    if autocast_dtype(x) is not None:
        x, weight = autocast(x, weight)
        if isinstance(bias, Tensor) and bias.dtype in (torch.bfloat16, torch.float16) and bias.dtype != x.dtype:
            bias = bias.float()
    natively, positives, labels = _checked(
        "linear_bce", x, weight, positives, bias, first_label, num_labels, chunk_size
    )
    # The reference goes through the node too, so that it doesn't keep the logits, unless a transform forbids that.
    run = _forward if not natively and is_transformed() else _loss
    loss = run(x, weight, positives, bias, labels, reduction == "none", natively)
    return loss / (x.shape[0] * labels[1]) if reduction == "mean" else loss


def linear_bce_step(
    x: Tensor,
    weight: Tensor,
    positives: Tensor,
    bias: Tensor | None = None,
    *,
    lr: float | Tensor,
    weight_decay: float = 0.0,
    reduction: str = "sum",
    stochastic_rounding: bool = True,
    seed: int | Tensor | None = None,
    input_grad: bool = True,
    first_label: int = 0,
    num_labels: int | None = None,
    chunk_size: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """One step of SGD on `linear_bce`, in place on `weight` and `bias`, with no weight gradient stored.

    Autograd records nothing of it. The other arguments are those of `linear_bce`.

    Args:
        lr: the learning rate. As a tensor on the weight's device, it can change between replays of a graph.
        weight_decay: the weight, but not the bias, is multiplied by `1 - lr * weight_decay`.
        reduction: "sum" or "mean".
        stochastic_rounding: whether 16-bit parameters are rounded so that small updates count on average.
        seed: fixes that rounding, and must differ from step to step. By default torch's generator draws it.
        input_grad: whether to compute the gradient of `x`.

    Returns:
        The loss, and its gradient for `x` or None. Both are in fp32, and from before the update.
        A step that is not finite changes nothing: its loss is NaN, and its gradient zero.
    """
    checks.check_reduction(reduction, "sum", "mean")
    if autocast_dtype(x) is not None and x.is_floating_point() and isinstance(weight, Tensor):
        x = x.to(weight.dtype)  # a cast of the weight would be updated in its place
    shard = (first_label, num_labels, chunk_size)
    natively, positives, labels = _checked("linear_bce_step", x, weight, positives, bias, *shard)
    checks.check_update(weight, bias, lr, weight_decay, seed)

    step: Any = native.bce_step if natively else reference.bce_step
    with torch.no_grad():
        one = x.new_ones((), dtype=reference.wide_dtype(x.dtype))
        terms = x.shape[0] * labels[1]
        factor = one / max(terms, 1) if reduction == "mean" else one
        rate = one * (lr.to(one.dtype) if isinstance(lr, Tensor) else lr)
        keep = 1 - weight_decay * rate if weight_decay else one
        seed = _seed_tensor(seed, x.device) if stochastic_rounding and weight.element_size() == 2 else None
        mark_written(weight, bias)
        taken, x, positives, numbers = finite_step(x, positives, labels[1], factor, rate * factor, keep)
        losses, grad_x = step(x, weight, positives, bias, *labels, *numbers, seed, input_grad)
        loss = losses.sum().where(taken, torch.nan)
        return loss / terms if reduction == "mean" else loss, grad_x if input_grad else None


def _checked(
    op: str,
    x: Tensor,
    weight: Tensor,
    positives: Tensor,
    bias: Tensor | None,
    first_label: int,
    num_labels: int | None,
    chunk_size: int | None,
) -> tuple[bool, Tensor, Labels]:
    """Whether the call runs natively, the positives in int64, and the labels."""
    obstacle, labels = checks.check_classifier(x, weight, positives, bias, first_label, num_labels, chunk_size)
    positives = positives.long()
    checks.check_ids(positives, labels[1])
    return runs_natively(op, obstacle), positives, labels


def _seed_tensor(seed: int | Tensor | None, device: torch.device) -> Tensor:
    if seed is None:
        return torch.randint(2**62, (), device=device)
    return seed if isinstance(seed, Tensor) else torch.full((), seed, dtype=torch.int64, device=device)


def _forward(
    x: Tensor, weight: Tensor, positives: Tensor, bias: Tensor | None, labels: Labels, by_row: bool, natively: bool
) -> Tensor:
    forward: Any = native.bce_forward if natively else reference.bce_forward
    losses: Tensor = forward(x, weight, positives, bias, *labels)
    return losses if by_row else losses.sum()


class _Loss(torch.autograd.Function):
    """Saves only its inputs. The backward pass computes the logits again."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        positives: Tensor,
        bias: Tensor | None,
        labels: Labels,
        by_row: bool,
        natively: bool,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, positives, bias)
        ctx.options = labels, by_row, natively
        return _forward(x, weight, positives, bias, labels, by_row, natively)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, positives, bias = ctx.saved_tensors
        labels, by_row, natively = ctx.options
        want_x, want_weight, _, want_bias = ctx.needs_input_grad[:4]
        factor, row_scale = reference.split_scale(grad) if by_row else (grad, None)
        backward: Any = native.bce_backward if natively else reference.bce_backward
        grad_x, grad_weight, grad_bias = backward(
            x, weight, positives, bias, *labels, factor, row_scale, want_x, want_weight, want_bias
        )
        return (
            grad_x.to(x.dtype) if want_x else None,
            grad_weight if want_weight else None,
            None,
            grad_bias if want_bias else None,
            *(None,) * 3,
        )

    @staticmethod
    def replay(ctx: Any, x: Tensor, weight: Tensor, positives: Tensor, bias: Tensor | None) -> Tensor:
        labels, by_row, _ = ctx.options
        return _forward(x, weight, positives, bias, labels, by_row, natively=False)


_loss = differentiable("linear_bce", _Loss, _forward)
