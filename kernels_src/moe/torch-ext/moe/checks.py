"""The layer's argument checks."""

from typing import Any

import torch
from torch import Tensor

from . import native
from ._runtime import (
    KERNEL_FLOATS,
    NO_WORK,
    Obstacle,
    check_dtype,
    check_floats,
    check_tensor,
    checked_once,
    obstacle_to,
    show,
)
from ._runtime.formats import check_packed, is_packed, packed_shape
from ._runtime.gates import Activation, GateArguments, check_activation, gate_arguments

MAX_SLOTS = 2**29
_INDEX_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_LAYOUT = "pass weights stored as [experts, in, out] as `weight.mT`, and gated=False if there is no gate"


@checked_once
def check_experts(
    hidden: Tensor,
    up_proj: Any,
    down_proj: Any,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: Activation,
    gated: bool,
    interleaved: bool,
    cast_to: torch.dtype | None,
) -> tuple[Obstacle, GateArguments | None, bool, bool]:
    """What keeps the call from the kernels, their form of the gate if any, and whether they need padding, and casts.

    Under autocast, whose dtype is `cast_to`, the two projections have yet to be cast.
    """
    check_floats("hidden", hidden, ("tokens", "hidden"))
    check_activation(activation, gated, interleaved)
    projections = {"up_proj": up_proj, "down_proj": down_proj}
    of_packed = [check_packed(name, one, ("experts",), hidden) for name, one in projections.items() if is_packed(one)]
    plain = [one for one in (up_proj, down_proj) if not is_packed(one)]
    if not is_packed(down_proj):
        check_tensor("down_proj", down_proj, ("experts", "hidden", "inner"))
    check_tensor("top_k_index", top_k_index, ("tokens", "top_k"))
    (tokens, width), (experts, _, inner), top_k = hidden.shape, _shape(down_proj), top_k_index.shape[1]
    up_width = 2 * inner if gated else inner

    def check_parameter(name: str, tensor: Any, shape: tuple[int, ...], advice: str) -> None:
        if is_packed(tensor):
            if (given := packed_shape(tensor)) != shape:
                raise ValueError(f"expected {name} to stand for {show(shape)}, got {show(given)}; check its format")
            return
        check_tensor(name, tensor, shape, hidden, advice)
        if cast_to != hidden.dtype or tensor.dtype not in KERNEL_FLOATS:
            check_dtype(name, tensor, [hidden.dtype], "cast it like hidden, or use autocast")

    check_parameter("down_proj", down_proj, (experts, width, inner), _LAYOUT)
    check_parameter("up_proj", up_proj, (experts, up_width, width), _LAYOUT)
    if up_bias is not None:
        check_parameter("up_bias", up_bias, (experts, up_width), "it has one value a row of up_proj")
    if down_bias is not None:
        check_parameter("down_bias", down_bias, (experts, width), "it has one value a row of down_proj")
    check_tensor("top_k_index", top_k_index, (tokens, top_k), hidden, "give one row a token")
    check_dtype("top_k_index", top_k_index, _INDEX_DTYPES, "the experts' ids precede their weights")
    check_floats("top_k_weights", top_k_weights, (tokens, top_k), hidden, "give one weight an entry of top_k_index")
    if experts == 0 or width == 0 or inner == 0:
        raise ValueError(f"expected at least one expert and non-zero widths, got down_proj {show(_shape(down_proj))}")
    if tokens * top_k > MAX_SLOTS:
        raise ValueError(f"expected tokens * top_k of at most {MAX_SLOTS}, got {tokens * top_k}; split the batch")

    obstacle = obstacle_to(native.DTYPES, hidden, *plain, top_k_index, top_k_weights, up_bias, down_bias)
    needs_padding = width % native.WIDTH_STEP != 0 or inner % native.WIDTH_STEP != 0
    for reason in of_packed:
        obstacle = obstacle or reason
    if of_packed and needs_padding:
        obstacle = obstacle or f"the kernels take packed experts whose widths are multiples of {native.WIDTH_STEP}"
    if tokens * top_k == 0:
        obstacle = NO_WORK
    elif obstacle is None and hidden.is_cuda and experts > native.CUDA_MAX_EXPERTS:
        obstacle = f"the cuda kernels take at most {native.CUDA_MAX_EXPERTS} experts; shard them"
    gate = None if callable(activation) else gate_arguments(activation, gated, interleaved)
    weights_fit = all(one.dtype == hidden.dtype for one in plain)
    routing_fits = top_k_index.dtype == torch.int64 and top_k_weights.dtype in (hidden.dtype, torch.float32)
    return obstacle, gate, needs_padding, not (weights_fit and routing_fits)


def _shape(weight: Any) -> tuple[int, ...]:
    return packed_shape(weight) if is_packed(weight) else tuple(weight.shape)


@checked_once
def check_factors(name: str, data: Any, a: Any, b: Any, scale: float) -> Obstacle:
    """Those of a `Weight` whose data has been checked."""
    experts, outputs, inputs = _shape(data)
    first, advice = data.codes if is_packed(data) else data, "the term is lora_b @ lora_a"
    check_floats(f"{name}.lora_a", a, (experts, "rank", inputs), first, advice)
    check_floats(f"{name}.lora_b", b, (experts, outputs, a.shape[1]), first, advice)
    if not 0 < a.shape[1] <= native.MAX_RANK:
        raise ValueError(
            f"expected {name} with a rank from 1 to {native.MAX_RANK}, got {a.shape[1]}; merge the factors"
        )
    if not isinstance(scale, (int, float)):
        raise TypeError(f"expected {name}.lora_scale as a number, got {type(scale).__name__}; put it into lora_b")
    return obstacle_to(KERNEL_FLOATS, a) or obstacle_to(KERNEL_FLOATS, b)
