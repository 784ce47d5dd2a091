"""Argument checks, shared by the native path and the reference."""

import torch
from torch import Tensor

MAX_SLOTS = 2**29
_FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_INDEX_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_rank(name: str, tensor: Tensor, rank: int, axes: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected {name} as a tensor {axes}, got {type(tensor).__name__}")
    if tensor.dim() != rank:
        raise ValueError(f"expected {name} with the axes {axes}, got shape {list(tensor.shape)}; reshape it")


def check_experts(
    hidden: Tensor,
    up_proj: Tensor,
    down_proj: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    gated: bool,
) -> None:
    check_rank("hidden", hidden, 2, "[tokens, hidden]")
    check_rank("up_proj", up_proj, 3, "[experts, 2 * inner, hidden]" if gated else "[experts, inner, hidden]")
    check_rank("down_proj", down_proj, 3, "[experts, hidden, inner]")
    check_rank("top_k_index", top_k_index, 2, "[tokens, top_k]")
    check_rank("top_k_weights", top_k_weights, 2, "[tokens, top_k]")
    if hidden.dtype not in _FLOAT_DTYPES:
        raise TypeError(f"expected hidden in bfloat16, float16, float32 or float64, got {hidden.dtype}; cast it")
    if top_k_index.dtype not in _INDEX_DTYPES:
        raise TypeError(f"expected integer expert ids in top_k_index, got {top_k_index.dtype}; it precedes the weights")
    if top_k_weights.dtype not in _FLOAT_DTYPES:
        raise TypeError(f"expected floating-point top_k_weights, got {top_k_weights.dtype}; cast them")

    tokens, width = hidden.shape
    experts, _, inner = down_proj.shape
    top_k = top_k_index.shape[1]
    up_width = 2 * inner if gated else inner
    layout = "pass weights stored as [experts, in, out] as `weight.mT`, and gated=False if there is no gate"
    _check_parameter("down_proj", down_proj, (experts, width, inner), hidden, layout)
    _check_parameter("up_proj", up_proj, (experts, up_width, width), hidden, layout)
    if up_bias is not None:
        check_rank("up_bias", up_bias, 2, "[experts, out]")
        _check_parameter("up_bias", up_bias, (experts, up_width), hidden, "it has one value a row of up_proj")
    if down_bias is not None:
        check_rank("down_bias", down_bias, 2, "[experts, hidden]")
        _check_parameter("down_bias", down_bias, (experts, width), hidden, "it has one value a row of down_proj")
    _check_operand("top_k_index", top_k_index, (tokens, top_k), hidden, "give one row a token")
    _check_operand("top_k_weights", top_k_weights, (tokens, top_k), hidden, "give one weight an entry of top_k_index")
    if experts == 0 or width == 0 or inner == 0:
        raise ValueError(f"expected at least one expert and non-zero widths, got down_proj {list(down_proj.shape)}")
    if tokens * top_k > MAX_SLOTS:
        raise ValueError(f"expected tokens * top_k of at most {MAX_SLOTS}, got {tokens * top_k}; split the batch")


def _check_operand(name: str, tensor: Tensor, shape: tuple[int, ...], hidden: Tensor, advice: str) -> None:
    if tensor.shape != shape:
        raise ValueError(f"expected {name} of shape {list(shape)}, got {list(tensor.shape)}; {advice}")
    if tensor.device != hidden.device:
        raise ValueError(f"expected {name} on {hidden.device} like hidden, got {tensor.device}; move it there")


def _check_parameter(name: str, tensor: Tensor, shape: tuple[int, ...], hidden: Tensor, advice: str) -> None:
    _check_operand(name, tensor, shape, hidden, advice)
    if tensor.dtype != hidden.dtype:
        raise TypeError(f"expected {name} in {hidden.dtype} like hidden, got {tensor.dtype}; cast it or use autocast")
