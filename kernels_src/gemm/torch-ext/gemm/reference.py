"""The ops in plain PyTorch, for any device and dtype. Those of the loss take the native ops' arguments."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ._runtime import without_autocast
from .rounding import BIAS_COLUMN, noise, round_stochastically

_ELEMENTS_AT_ONCE = 2**23  # of a chunk's logits and weights together


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums are taken."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def _product(a: Tensor, b: Tensor) -> Tensor:
    wide = wide_dtype(a.dtype)
    with without_autocast(a):
        return a.to(wide) @ b.to(wide)


def gemm(
    a: Tensor, b: Tensor, out: Tensor | None, *, alpha: float, beta: float, sigmoid: bool, out_dtype: torch.dtype
) -> Tensor:
    result = alpha * _product(a, b)
    if out is not None and beta != 0:
        result = result + beta * out.to(result.dtype)
    result = result.sigmoid() if sigmoid else result
    return result.to(out_dtype) if out is None else out.copy_(result)


def _chunks(
    x: Tensor, weight: Tensor, positives: Tensor, bias: Tensor | None, first_label: int, chunk: int
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each chunk's labels, its signs, which are -1 at the positives, and its logits times those: [rows, labels].

    The loss is the softplus of such a margin, and its derivative by the logit is the sign times the sigmoid.
    """
    chunk = chunk or _ELEMENTS_AT_ONCE // (x.shape[0] + x.shape[1] + 1) + 1
    for first in range(0, weight.shape[0], chunk):
        labels = slice(first, min(first + chunk, weight.shape[0]))
        logits = _product(x, weight[labels].T)
        logits = logits if bias is None else logits + bias[labels]
        count, ids = logits.shape[1], positives - (first_label + first)
        spare_if_outside = torch.where((ids >= 0) & (ids < count), ids, count)
        signs = logits.new_ones(x.shape[0], count + 1).scatter(1, spare_if_outside, -1.0)[:, :count]
        yield labels, signs, signs * logits


def _first_losses(x: Tensor, positives: Tensor, all_labels: int) -> Tensor:
    """Zero, or NaN for a row with an id out of range."""
    wrong = ((positives < -1) | (positives >= all_labels)).any(1)
    return torch.where(wrong, torch.nan, 0.0).to(wide_dtype(x.dtype))


def _losses(margins: Tensor) -> Tensor:
    return -torch.nn.functional.logsigmoid(-margins).sum(1)


def bce_forward(
    x: Tensor, weight: Tensor, positives: Tensor, bias: Tensor | None, first_label: int, all_labels: int, chunk: int
) -> Tensor:
    losses = _first_losses(x, positives, all_labels)
    for _, _, margins in _chunks(x, weight, positives, bias, first_label, chunk):
        losses = losses + _losses(margins)
    return losses


def bce_backward(
    x: Tensor,
    weight: Tensor,
    positives: Tensor,
    bias: Tensor | None,
    first_label: int,
    all_labels: int,
    chunk: int,
    factor: Tensor,
    row_scale: Tensor | None,
    want_x: bool,
    want_weight: bool,
    want_bias: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    scale = factor if row_scale is None else factor * row_scale[:, None]
    grad_x = x.new_zeros(x.shape, dtype=factor.dtype)
    grad_weight = weight.new_empty(weight.shape if want_weight else 0)
    grad_bias = x.new_empty(0) if bias is None else torch.empty_like(bias)
    for labels, signs, margins in _chunks(x, weight, positives, bias, first_label, chunk):
        grads = scale * signs * margins.sigmoid()
        if want_x:
            grad_x += _product(grads, weight[labels])
        if want_weight:
            grad_weight[labels] = _product(grads.T, x)
        if want_bias:
            grad_bias[labels] = grads.sum(0)
    return grad_x, grad_weight, grad_bias


def bce_step(
    x: Tensor,
    weight: Tensor,
    positives: Tensor,
    bias: Tensor | None,
    first_label: int,
    all_labels: int,
    chunk: int,
    factor: Tensor,
    rate: Tensor,
    keep: Tensor,
    seed: Tensor | None,
    want_x: bool,
) -> tuple[Tensor, Tensor]:
    x = x.to(factor.dtype, copy=True)  # it may be a view of the weight
    losses, grad_x = _first_losses(x, positives, all_labels), torch.zeros_like(x)
    for labels, signs, margins in _chunks(x, weight, positives, bias, first_label, chunk):
        grads, before = signs * margins.sigmoid(), weight[labels].to(x.dtype)
        losses += _losses(margins)
        if want_x:
            grad_x += factor * _product(grads, before)
        row = first_label + labels.start
        _store(weight[labels], keep * before - rate * _product(grads.T, x), seed, row, 0)
        if bias is not None:
            _store(bias[labels, None], (bias[labels] - rate * grads.sum(0))[:, None], seed, row, BIAS_COLUMN)
    return losses, grad_x


def _store(out: Tensor, values: Tensor, seed: Tensor | None, first_row: int, first_col: int) -> None:
    if seed is not None and out.element_size() == 2:
        rows = torch.arange(first_row, first_row + out.shape[0], device=out.device)
        cols = torch.arange(first_col, first_col + out.shape[1], device=out.device)
        values = round_stochastically(values, out.dtype, noise(seed, rows, cols))
    out.copy_(values)


def split_scale(grad: Tensor) -> tuple[Tensor, Tensor]:
    """A factor for the fp32 sums, and each row's scale in [-1, 1], which is small enough to enter 16-bit terms."""
    finite = grad.abs().nan_to_num(0.0, 0.0)  # a row that is not finite must not spoil the other rows' gradients
    factor = torch.nn.functional.pad(finite, (0, 1), value=torch.finfo(grad.dtype).tiny).amax()
    return factor, grad / factor
