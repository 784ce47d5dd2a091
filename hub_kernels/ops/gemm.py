"""The ops of the `gemm` kernel. `make ops` writes this file from that kernel's package."""

import torch
from torch import Tensor

from ._dispatch import forwarded
from .moe import PackedWeight


@forwarded("gemm")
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


@forwarded("gemm")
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


@forwarded("gemm")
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


@forwarded("gemm")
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


@forwarded("gemm")
def packed_linear(x: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    """`F.linear` with a quantised weight. Nothing but its codes and scales is kept for the backward pass.

    Args:
        x: [..., in].
        weight: stands for [out, in].
        bias: [out], in the dtype of `x`.

    Returns:
        [..., out], in the dtype of `x`, or autocast's.
    """


@forwarded("gemm")
def unpack(weight: PackedWeight, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """The values of a quantised weight, [..., out, in]. Each is computed in fp32, and rounded once to `dtype`."""
