"""The ops of the `rowwise` kernel. `make ops` writes this file from that kernel's package."""

import torch
from torch import Tensor

from ._dispatch import forwarded
from .moe import ClampedGate


@forwarded("rowwise")
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """The `rms_norm` of `residual + scale * x`, and that sum. Both are contiguous, in the wider of the dtypes."""


@forwarded("rowwise")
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


@forwarded("rowwise")
def gated_activation(gate: Tensor, up: Tensor | None = None, activation: str | ClampedGate = "silu") -> Tensor:
    """`activation(gate) * up`, in fp32 and rounded once. For its gradients it saves only the two.

    Args:
        gate, up: [..., width]. Without `up`, the last axis of `gate` holds the gate and then up.
        activation: "silu", "gelu", "gelu_tanh", "relu", "relu2", "identity" or a `ClampedGate`.

    Returns:
        A contiguous tensor like `up`.
    """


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
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    groups: int = 1,
    gate: Tensor | None = None,
    gate_activation: str = "silu",
    gate_first: bool = False,
) -> Tensor:
    """`x / sqrt(mean(x^2) + eps) * (weight_offset + weight)` over the last axis, in fp32 and rounded once.

    Args:
        x: [..., width].
        weight: [width], or None. Its dtype may differ from that of `x`.
        weight_offset: 1 for models that store `weight - 1`, such as Gemma.
        groups: into how many equal parts the last axis is cut, each with a mean of its own.
        gate: like `x`. Its activation multiplies the result or, with `gate_first`, `x` before the norm.
        gate_activation: "silu" or "sigmoid".

    Returns:
        A contiguous tensor like `x`.
    """


@forwarded("rowwise")
def rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    pairing: str = "split",
    rotary_dim: int | None = None,
    head_axis: int = 1,
    eps: float | None = None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor | None]:
    """Turns each pair of features `(a, b)` of q and k into `(a * cos - b * sin, b * cos + a * sin)`, in one launch.

    Args:
        q, k: [batch, heads, tokens, head_dim]. Their numbers of heads may differ, and `k` may be None.
        cos, sin: [batch or 1, tokens, n], in any dtype. With n = rotary_dim / 2 there is an entry for each pair, and
            with n = rotary_dim for each turned feature of the result, as most transformers models have it.
        pairing: "split" pairs feature i with i + rotary_dim / 2, and "adjacent" pairs 2i with 2i + 1.
            "adjacent_to_split" reads adjacent pairs and writes split ones, as DeepSeek does.
        rotary_dim: how many of a head's first features are turned. By default, all.
        head_axis: 2 if q and k are [batch, tokens, heads, head_dim].
        eps: if given, each head first goes through `rms_norm`, with `q_weight` or `k_weight` and `weight_offset`.

    Returns:
        Tensors like q and k. The kernels lay them out as [batch, tokens, heads, head_dim] in memory.
    """


@forwarded("rowwise")
def route(
    logits: Tensor,
    top_k: int,
    *,
    score: str = "softmax",
    normalize: bool = True,
    scale: float = 1.0,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    group_top: int = 2,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Chooses each token's `top_k` experts, best first, and weighs them. Of equal experts, the lowest id is chosen.

    Args:
        logits: [tokens, experts].
        score: "softmax", "sigmoid" or "sqrt_softplus", which turns logits into scores.
        normalize: whether the chosen scores are divided by their sum. A softmax is then one over the chosen logits.
        scale: what the weights are multiplied by.
        bias: [experts]. It is added to the scores for the choice alone, and has no gradient.
        groups, top_groups: the experts form equal groups, and only those of the best `top_groups` can be chosen.
        group_top: 1 or 2. A group counts as the sum of so many of its best scores, with the bias.
        dtype: that of the weights. By default, that of the logits.

    Returns:
        The ids in int64 and the weights, both [tokens, top_k], as `moe_experts` takes them.
    """


@forwarded("rowwise")
def softmax(x: Tensor) -> Tensor:
    """`exp(x) / sum(exp(x))` over the last axis. A row with NaN or +inf, or of only -inf, gives NaN, as in torch.

    Returns:
        A contiguous tensor like `x`. Under autocast on CUDA it is fp32, as torch's is.
    """
