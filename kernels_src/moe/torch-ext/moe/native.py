"""What this build can run natively, and the shapes of its ops' results for tracing."""

import torch
from torch import Tensor

from ._ops import add_op_namespace_prefix, ops

_DTYPES = {"cpu": (torch.bfloat16, torch.float32), "cuda": (torch.bfloat16, torch.float16)}
_CUDA_ROW_ALIGN = 16  # kRowAlign in moe.h
_CUDA_MAX_EXPERTS = 2048  # kMaxExperts in cuda/route.cu


def _device_type() -> str | None:
    if not hasattr(ops, "experts"):
        return None
    has_cuda = torch._C._dispatch_has_kernel_for_dispatch_key(add_op_namespace_prefix("experts"), "CUDA")
    return "cuda" if has_cuda else "cpu"


DEVICE_TYPE = _device_type()  # None in the build that is only the reference
WIDTH_STEP = 8 if DEVICE_TYPE == "cuda" else 1  # the native ops take widths that are multiples of this


def device_obstacle(device_type: str) -> str | None:
    """Why tensors on this type of device can't go to the native ops, or None if they can."""
    if device_type == DEVICE_TYPE:
        return None
    return f"this build is for {DEVICE_TYPE} tensors, got {device_type}; load the kernel for that device"


def experts_obstacle(device_type: str, down_proj: Tensor) -> str | None:
    """Why this layer can't run natively, or None if it can."""
    if device_type != DEVICE_TYPE:
        return device_obstacle(device_type)
    dtypes = _DTYPES[device_type]
    if down_proj.dtype not in dtypes:
        return f"the {device_type} kernels take {dtypes[0]} and {dtypes[1]}, got {down_proj.dtype}; cast the model"
    if device_type == "cuda" and down_proj.shape[0] > _CUDA_MAX_EXPERTS:
        return f"the cuda kernels take at most {_CUDA_MAX_EXPERTS} experts; shard them"
    return None


def _route(top_k_index: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    rows = top_k_index.numel() + (_CUDA_ROW_ALIGN - 1 if DEVICE_TYPE == "cuda" else 0) * experts
    offsets = top_k_index.new_empty(experts + 1, dtype=torch.int32)
    return offsets, offsets.new_empty(rows), offsets.new_empty(top_k_index.shape)


def _up(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor, row_slot: Tensor, *rest: object
) -> tuple[Tensor, Tensor]:
    _slot_row, _activation, gating, *_, keep_pre = rest
    rows, width = row_slot.shape[0], weight.shape[1]
    return hidden.new_empty(rows, width // 2 if gating else width), hidden.new_empty(rows if keep_pre else 0, width)


def _down(
    act: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scores: Tensor | None,
    offsets: Tensor,
    row_slot: Tensor,
    slot_row: Tensor,
) -> Tensor:
    return act.new_empty(slot_row.shape[0], weight.shape[1])


def _experts(hidden: Tensor, *_: object) -> Tensor:
    return hidden.new_empty(hidden.shape)


def _down_backward(
    grad_out: Tensor, weight: Tensor, pre: Tensor, scores: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    grad_scores = scores.new_empty(scores.shape, dtype=torch.float32)
    return pre.new_empty(pre.shape), pre.new_empty(pre.shape[0], weight.shape[1]), grad_scores


def _weight_grad(
    by_row: Tensor, by_token: Tensor, offsets: Tensor, row_slot: Tensor, slot_row: Tensor, token_side_first: bool
) -> Tensor:
    first, second = (by_token, by_row) if token_side_first else (by_row, by_token)
    return by_row.new_empty(offsets.shape[0] - 1, first.shape[1], second.shape[1])


def _transpose(weight: Tensor) -> Tensor:
    return weight.new_empty(weight.mT.shape)


if DEVICE_TYPE is not None:
    for _fake in (_route, _up, _down, _experts, _down_backward, _weight_grad, _transpose):
        torch.library.register_fake(add_op_namespace_prefix(_fake.__name__.removeprefix("_")), _fake)
