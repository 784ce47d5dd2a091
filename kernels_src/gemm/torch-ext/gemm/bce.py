"""A linear layer with binary cross-entropy: the loss with its gradients, and the fused training step."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import checks, native, reference
from ._ops import ops
from .finite import finite_step

Labels = tuple[int, int, int]  # the weight's first label, the whole classifier's count, and the chunk size or 0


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
    """The binary cross-entropy of `x @ weight.T + bias`, where each row's `positives` are 1 and all other labels 0.

    [rows, width], [labels, width], [rows, most] padded with -1, [labels] -> a number, or [rows] for "none", in fp32.
    """
    checks.check_axes("x", x, "rows", "width")
    checks.check_axes("weight", weight, "labels", "width")
    checks.check_reduction(reduction, "sum", "mean", "none")
    x, weight = checks.autocast(x, weight)
    if checks.is_autocast(x) and isinstance(bias, Tensor) and bias.dtype in (torch.bfloat16, torch.float16):
        bias = bias if bias.dtype == x.dtype else bias.float()
    positives, labels = _checked(x, weight, positives, bias, first_label, num_labels, chunk_size)

    natively = native.takes("linear_bce", x, weight)
    loss: Tensor
    if torch.is_grad_enabled() and any(one is not None and one.requires_grad for one in (x, weight, bias)):
        if weight is x:
            weight = weight.view_as(weight)  # Dynamo refuses a node that gets one tensor twice
        loss = _Loss.apply(x, weight, positives, bias, labels, reduction == "none", natively)
    else:
        loss = _forward(x, weight, positives, bias, labels, reduction == "none", natively)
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

    Returns the loss and its gradient for `x`, both in fp32 and both from before the update. A step that is not
    finite changes nothing: its loss is NaN, and its gradient zero.
    """
    checks.check_axes("x", x, "rows", "width")
    checks.check_axes("weight", weight, "labels", "width")
    checks.check_reduction(reduction, "sum", "mean")
    if checks.is_autocast(x) and x.is_floating_point():  # a cast of the weight would be updated in its place
        x = x.to(weight.dtype)
    positives, labels = _checked(x, weight, positives, bias, first_label, num_labels, chunk_size)
    checks.check_update(weight, bias, lr, weight_decay, seed)

    step = ops.bce_step.default if native.takes("linear_bce_step", x, weight) else reference.bce_step
    with torch.no_grad():
        one = x.new_ones((), dtype=checks.wide_dtype(x.dtype))
        terms = x.shape[0] * labels[1]
        factor = one / max(terms, 1) if reduction == "mean" else one
        rate = one * (lr.to(one.dtype) if isinstance(lr, Tensor) else lr)
        keep = 1 - weight_decay * rate if weight_decay else one
        seed = _seed_tensor(seed, x.device) if stochastic_rounding and weight.element_size() == 2 else None
        if not torch.compiler.is_compiling():
            torch.autograd.graph.increment_version([weight] if bias is None else [weight, bias])
        taken, x, positives, numbers = finite_step(x, positives, labels[1], factor, rate * factor, keep)
        losses, grad_x = step(x, weight, positives, bias, *labels, *numbers, seed, input_grad)
        loss = losses.sum().where(taken, torch.nan)
        return loss / terms if reduction == "mean" else loss, grad_x if input_grad else None


def _checked(
    x: Tensor,
    weight: Tensor,
    positives: Tensor,
    bias: Tensor | None,
    first_label: int,
    num_labels: int | None,
    chunk_size: int | None,
) -> tuple[Tensor, Labels]:
    num_labels = weight.shape[0] if num_labels is None else num_labels
    checks.check_classifier(x, weight, positives, bias)
    checks.check_labels(weight.shape[0], first_label, num_labels, chunk_size)
    positives = positives.long()
    checks.check_ids(positives, num_labels)
    return positives, (first_label, num_labels, chunk_size or 0)


def _seed_tensor(seed: int | Tensor | None, device: torch.device) -> Tensor:
    if seed is None:
        return torch.randint(2**62, (), device=device)
    return seed if isinstance(seed, Tensor) else torch.full((), seed, dtype=torch.int64, device=device)


def _forward(
    x: Tensor, weight: Tensor, positives: Tensor, bias: Tensor | None, labels: Labels, by_row: bool, natively: bool
) -> Tensor:
    forward = ops.bce_forward.default if natively else reference.bce_forward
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
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, positives, bias = ctx.saved_tensors
        labels, by_row, natively = ctx.options
        want_x, want_weight, _, want_bias = ctx.needs_input_grad[:4]
        factor, row_scale = _split(grad) if by_row else (grad, None)
        backward: Any = ops.bce_backward.default if natively else reference.bce_backward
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


def _split(grad: Tensor) -> tuple[Tensor, Tensor]:
    """A factor for the fp32 sums, and each row's scale in [-1, 1], which is small enough to enter 16-bit terms."""
    finite = grad.abs().nan_to_num(0.0, 0.0)  # a row that is not finite must not spoil the other rows' gradients
    factor = torch.nn.functional.pad(finite, (0, 1), value=torch.finfo(grad.dtype).tiny).amax()
    return factor, grad / factor
