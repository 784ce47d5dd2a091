"""The native ops, each given by the shapes of its results, and their limits. moe.h says what they compute."""

import torch
from torch import Tensor

from ._runtime import DEVICE_TYPE, native_op

DTYPES = (torch.bfloat16, torch.float16 if DEVICE_TYPE == "cuda" else torch.float32)
WIDTH_STEP = 8 if DEVICE_TYPE == "cuda" else 1  # they take widths that are multiples of this
CUDA_MAX_EXPERTS = 2048  # kMaxExperts in cuda/route.cu
_ROW_ALIGN = 16 if DEVICE_TYPE == "cuda" else 1  # kRowAlign in moe.h


def _routing(top_k_index: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    offsets = top_k_index.new_empty(experts + 1, dtype=torch.int32)
    rows = top_k_index.numel() + (_ROW_ALIGN - 1) * experts
    return offsets, offsets.new_empty(rows), offsets.new_empty(top_k_index.shape)


@native_op
def route(top_k_index: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """offsets, row_slot and slot_row: the routing, which the other ops take."""
    return _routing(top_k_index, experts)


@native_op
def up(hidden: Tensor, weight: Tensor, bias: Tensor | None, *routing: Tensor) -> Tensor:
    return hidden.new_empty(routing[1].shape[0], weight.shape[1])


@native_op
def down(act: Tensor, weight: Tensor, bias: Tensor | None, scores: Tensor | None, *routing: Tensor) -> Tensor:
    return act.new_empty(routing[2].shape[0], weight.shape[1])


@native_op
def experts(hidden: Tensor, *_: object) -> Tensor:
    return hidden.new_empty(hidden.shape)


@native_op
def experts_with_pre(
    hidden: Tensor, up_proj: Tensor, down_proj: Tensor, top_k_index: Tensor, *_: object
) -> tuple[Tensor, ...]:
    """The result of `experts`, then the pre-activation and the routing."""
    routing = _routing(top_k_index, up_proj.shape[0])
    return hidden.new_empty(hidden.shape), hidden.new_empty(routing[1].shape[0], up_proj.shape[1]), *routing


@native_op
def down_backward(
    grad_out: Tensor, weight: Tensor, pre: Tensor, scores: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    grad_scores = scores.new_empty(scores.shape, dtype=torch.float32)
    return pre.new_empty(pre.shape), pre.new_empty(pre.shape[0], weight.shape[1]), grad_scores


@native_op
def weight_grad(by_row: Tensor, by_token: Tensor, offsets: Tensor, *others: object) -> Tensor:
    token_side_first = others[-1]
    first, second = (by_token, by_row) if token_side_first else (by_row, by_token)
    return by_row.new_empty(offsets.shape[0] - 1, first.shape[1], second.shape[1])


@native_op
def transpose(weight: Tensor) -> Tensor:
    return weight.new_empty(weight.mT.shape)
