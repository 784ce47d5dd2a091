"""From a router's logits to its choices. decoder.h says what the native ops compute."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._runtime import (
    FLOATS,
    KERNEL_FLOATS,
    Obstacle,
    allow_missing_grads,
    check_floats,
    checked_once,
    differentiable,
    native_op,
    runs_natively,
)
from .norms import obstacle_among

_MOST_EXPERTS, _MOST_CHOICES, _MOST_GROUPS, _EPS = 2048, 32, 32, 1e-20  # as in decoder.h
_SCORES = ("softmax", "sigmoid", "sqrt_softplus")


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
    obstacle, options, dtype = _check(
        logits, bias, top_k, score, normalize, scale, groups, top_groups, group_top, dtype
    )
    if bias is not None and bias.requires_grad:
        bias = bias.detach()
    if runs_natively("route", obstacle):
        return _routed(logits, bias, *options, KERNEL_FLOATS.index(dtype))
    return reference(logits, bias, options, dtype)


@checked_once
def _check(
    logits: Tensor,
    bias: Tensor | None,
    top_k: int,
    score: str,
    normalize: bool,
    scale: float,
    groups: int,
    top_groups: int,
    group_top: int,
    dtype: torch.dtype | None,
) -> tuple[Obstacle, tuple[Any, ...], torch.dtype]:
    """The obstacle, the options as the native op takes them, and the weights' dtype."""
    check_floats("logits", logits, ("tokens", "experts"))
    experts, dtype = logits.shape[1], logits.dtype if dtype is None else dtype
    if bias is not None:
        check_floats("bias", bias, (experts,), logits)
    counts = top_k, groups, top_groups, group_top
    if not all(isinstance(one, int) for one in counts) or not isinstance(scale, (int, float)):
        given = ", ".join(type(one).__name__ for one in (*counts, scale))
        raise TypeError(f"expected top_k, groups, top_groups and group_top as integers, scale as a number, got {given}")
    if score not in _SCORES or dtype not in FLOATS:
        raise ValueError(f"expected a score among {_SCORES} and a floating dtype, got {score!r} and {dtype}")
    if not 0 < top_groups <= groups or experts % groups:
        raise ValueError(f"expected some of a number of groups that divides {experts}, got {top_groups} of {groups}")
    group_top = 1 if top_groups == groups else group_top
    if group_top not in (1, 2) or (groups > 1 and group_top > experts // groups):
        raise ValueError(f"expected a group_top of 1 or 2, and at most a group's size, got {group_top!r}")
    if not 0 < top_k <= experts // groups * top_groups:
        raise ValueError(f"expected top_k from 1 to the {experts // groups * top_groups} experts on offer, got {top_k}")

    obstacle = obstacle_among(logits, bias)
    if obstacle is None and (experts > _MOST_EXPERTS or top_k > _MOST_CHOICES or groups > _MOST_GROUPS):
        obstacle = (
            f"the kernels take at most {_MOST_EXPERTS} experts, {_MOST_CHOICES} choices and {_MOST_GROUPS} groups"
        )
    if obstacle is None and dtype not in KERNEL_FLOATS:
        obstacle = f"the kernels give weights of at most 32 bits, got {dtype}"
    return obstacle, (top_k, _SCORES.index(score), bool(normalize), scale, groups, top_groups, group_top), dtype


def _scores(logits: Tensor, score: int) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if _SCORES[score] == "sqrt_softplus":
        squares = F.softplus(logits)
        return squares.where(squares != 0, 1).sqrt() * (squares != 0)  # the root's slope at zero would make a NaN
    return logits.sigmoid() if _SCORES[score] == "sigmoid" else logits.softmax(-1)


def _weights(scores: Tensor, ids: Tensor, normalize: bool, scale: float) -> Tensor:
    chosen = scores.gather(-1, ids)
    return scale * (chosen / (chosen.sum(-1, keepdim=True) + _EPS) if normalize else chosen)


def _best(values: Tensor, count: int) -> Tensor:
    return values.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def reference(
    logits: Tensor, bias: Tensor | None, options: tuple[Any, ...], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    top_k, score, normalize, scale, groups, top_groups, group_top = options
    scores = _scores(logits, score)
    ranks = (scores + bias if bias is not None else scores if top_groups < groups else logits).detach()
    if top_groups < groups:
        ranks = ranks.unflatten(-1, (groups, -1))
        best = _best(ranks.topk(group_top).values.sum(-1), top_groups)
        kept = (best[..., None] == torch.arange(groups, device=best.device)).any(-2)
        ranks = ranks.where(kept[..., None], -math.inf).flatten(-2)
    ids = _best(ranks, top_k).contiguous()
    return ids, _weights(scores, ids, normalize, scale).to(dtype)


@native_op
def _route(logits: Tensor, bias: Tensor | None, top_k: int, *rest: Any) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=torch.int64), logits.new_empty(shape, dtype=KERNEL_FLOATS[rest[-1]])


@native_op
def _route_backward(grad_weights: Tensor, logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, bias: Tensor | None, *options: Any) -> tuple[Tensor, Tensor]:
        ids, weights = _route(logits, bias, *options)
        ctx.save_for_backward(logits, ids)
        ctx.scoring, ctx.dtype = options[1:4], weights.dtype
        allow_missing_grads(ctx)
        return ids, weights

    @staticmethod
    def backward(ctx: Any, _: Tensor | None, grad_weights: Tensor | None) -> tuple[Tensor | None, ...]:
        grad = None if grad_weights is None else _route_backward(grad_weights, *ctx.saved_tensors, *ctx.scoring)
        return grad, *(None,) * 9

    @staticmethod
    def replay(ctx: Any, logits: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        score, normalize, scale = ctx.scoring
        return ids, _weights(_scores(logits, score), ids, normalize, scale).to(ctx.dtype)


_routed = differentiable("route", _Route, _route)
