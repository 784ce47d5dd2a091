"""The native ops, each given by the shapes of its results, and their limits. moe.h says what they compute."""

from typing import Any

import torch
from torch import Tensor

from ._runtime import DEVICE_TYPE, native_op
from ._runtime.formats import operand_shape

DTYPES = (torch.bfloat16, torch.float16 if DEVICE_TYPE == "cuda" else torch.float32)
WIDTH_STEP = 8 if DEVICE_TYPE == "cuda" else 1  # they take widths that are multiples of this
CUDA_MAX_EXPERTS = 2048  # kMaxExperts in cuda/route.cu
MAX_RANK = 4096  # kMaxRank in moe.h
_ROW_ALIGN = 16 if DEVICE_TYPE == "cuda" else 1  # kRowAlign in moe.h


def _routing(top_k_index: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    offsets = top_k_index.new_empty(experts + 1, dtype=torch.int32)
    rows = top_k_index.numel() + (_ROW_ALIGN - 1) * experts
    return offsets, offsets.new_empty(rows), offsets.new_empty(top_k_index.shape)


@native_op
def route(top_k_index: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """offsets, row_slot and slot_row: the routing, which the other ops take."""
    return _routing(top_k_index, experts)


def _outputs(weight: Tensor, scales: Any, global_scale: Any, packing: Any, *_: object) -> int:
    return operand_shape(weight, packing)[1]


def _low(like: Tensor, rows: int, a: Tensor | None) -> Tensor | None:
    return None if a is None else like.new_empty(rows, (a.shape[1] + _ROW_ALIGN - 1) // _ROW_ALIGN * _ROW_ALIGN)


@native_op
def up(hidden: Tensor, *rest: Any) -> tuple[Tensor, Any]:
    rows, a = rest[-2].shape[0], rest[5]
    return hidden.new_empty(rows, _outputs(*rest)), _low(hidden, rows, a)


@native_op
def down(act: Tensor, *rest: Any) -> tuple[Tensor, Any]:
    tokens, a = rest[-1].shape[0], rest[5]
    return act.new_empty(tokens, _outputs(*rest)), _low(act, act.shape[0], a)


@native_op
def experts(hidden: Tensor, *_: object) -> Tensor:
    return hidden.new_empty(hidden.shape)


@native_op
def experts_with_pre(hidden: Tensor, up_proj: Tensor, down_proj: Tensor, top_k_index: Tensor, *rest: Any) -> Any:
    """The result of `experts`, then the pre-activation, the low rows of both projections and the routing."""
    routing = _routing(top_k_index, up_proj.shape[0])
    rows, up_a, down_a = routing[1].shape[0], rest[3], rest[5]
    lows = _low(hidden, rows, up_a), _low(hidden, rows, down_a)
    return hidden.new_empty(hidden.shape), hidden.new_empty(rows, up_proj.shape[1]), *lows, *routing


@native_op
def down_backward(grad_out: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor, Any]:
    a, _, _, pre, scores = rest[4:9]
    rows, grad_scores = pre.shape[0], scores.new_empty(scores.shape, dtype=torch.float32)
    return pre.new_empty(pre.shape), pre.new_empty(rows, _outputs(*rest)), grad_scores, _low(pre, rows, a)


@native_op
def factor_grad(factor: Tensor, *rest: Any) -> Tensor:
    (experts, rank, _), experts_last = factor.shape, rest[-1]
    return (
        factor.new_empty_strided(factor.shape, (1, experts, rank * experts))
        if experts_last
        else factor.new_empty(factor.shape)
    )


@native_op
def weight_grad(by_row: Tensor, by_token: Tensor, offsets: Tensor, *others: object) -> Tensor:
    token_side_first = others[-1]
    first, second = (by_token, by_row) if token_side_first else (by_row, by_token)
    return by_row.new_empty(offsets.shape[0] - 1, first.shape[1], second.shape[1])


@native_op
def transpose(weight: Tensor) -> Tensor:
    return weight.new_empty(weight.mT.shape)
