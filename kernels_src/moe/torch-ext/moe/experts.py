"""The experts layer: checks its arguments and picks the way to run them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import autograd, native, reference
from ._runtime import autocast, autocast_dtype, runs_natively
from ._runtime.formats import PackedWeight, check_frozen, is_packed, native_arguments
from ._runtime.gates import ClampedGate, apply_gate
from .checks import check_experts, check_factors
from .forms import is_misaligned, prepared
from .padding import pad_activation, pad_last, paddings
from .weight import Weight, parts_of


def moe_experts(
    hidden: Tensor,
    up_proj: Tensor | PackedWeight | Weight,
    down_proj: Tensor | PackedWeight | Weight,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    activation: str | ClampedGate | Callable[[Tensor], Tensor] = "silu",
    gated: bool = True,
    interleaved: bool = False,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    """Run each token through its chosen experts and sum the results by weight.

    Args:
        hidden: [T, H].
        up_proj: [E, 2I, H] with the gate first, or [E, I, H] if not gated. Pass transposed weights as `weight.mT`.
        down_proj: [E, H, I]. Either projection may be a `PackedWeight`, or a `Weight`, which adds a low-rank term.
        top_k_index: [T, k] expert ids. An id outside [0, E) adds nothing and gets no gradient.
        top_k_weights: [T, k], in any floating-point dtype.
        activation: "silu", "gelu", "gelu_tanh", "relu", "relu2", "identity" or a `ClampedGate`, which are fused; or a
            function that maps the up-projection's output [rows, 2I] to [rows, I], row by row.
        gated: whether the activation of the gate columns multiplies the up columns.
        interleaved: whether gate and up alternate, gate first, instead of filling one half each.
        up_bias: [E, 2I], or [E, I] if not gated.
        down_bias: [E, H], added before the weighting.

    Returns:
        [T, H], in the dtype of `hidden`, or autocast's.
    """
    up, up_a, up_b, up_scale = parts_of(up_proj)
    down, down_a, down_b, down_scale = parts_of(down_proj)
    if (cast_to := autocast_dtype(hidden)) is not None:
        hidden, up_bias, down_bias = autocast(hidden, up_bias, down_bias)
    obstacle, gate, needs_padding, needs_casts = check_experts(
        hidden, up, down, top_k_index, top_k_weights, up_bias, down_bias, activation, gated, interleaved, cast_to
    )
    if up_a is not None or up_b is not None:
        of_factors = check_factors("up_proj", up, up_a, up_b, up_scale)
        obstacle = obstacle or of_factors
    if down_a is not None or down_b is not None:
        of_factors = check_factors("down_proj", down, down_a, down_b, down_scale)
        obstacle = obstacle or of_factors
    up_scales = up_global = up_packing = down_scales = down_global = down_packing = None
    if up_is_packed := is_packed(up):
        check_frozen("up_proj", up)
    if down_is_packed := is_packed(down):
        check_frozen("down_proj", down)
    if not runs_natively("moe_experts", obstacle):
        if not up_is_packed and up.dtype != hidden.dtype:
            up = prepared(up, hidden.dtype)
        if not down_is_packed and down.dtype != hidden.dtype:
            down = prepared(down, hidden.dtype)
        return reference.moe_experts(
            hidden,
            Weight(up, up_a, up_b, up_scale),
            Weight(down, down_a, down_b, down_scale),
            top_k_index,
            top_k_weights,
            activation=activation,
            gated=gated,
            interleaved=interleaved,
            up_bias=up_bias,
            down_bias=down_bias,
        )

    if needs_padding:
        (_, width, inner), step = down.shape, native.WIDTH_STEP
        of_up, of_down = paddings(step, gated, interleaved)
        return moe_experts(
            pad_last(hidden, step),
            Weight(prepared(up, hidden.dtype, of_up), *of_up.pad_factors(up_a, up_b), up_scale),
            Weight(prepared(down, hidden.dtype, of_down), *of_down.pad_factors(down_a, down_b), down_scale),
            top_k_index,
            top_k_weights,
            activation=pad_activation(activation, inner, step, gated, interleaved),
            gated=gated,
            interleaved=interleaved,
            up_bias=None if up_bias is None else of_up.pad_outputs(up_bias),
            down_bias=None if down_bias is None else pad_last(down_bias, step),
        )[:, :width].contiguous()

    ids, scores = top_k_index, top_k_weights
    if needs_casts or (not is_dynamo_compiling() and (is_misaligned(up) or is_misaligned(down))):
        up, down, ids = prepared(up, hidden.dtype), prepared(down, hidden.dtype), ids.long()
        scores = scores if scores.dtype == hidden.dtype else scores.float()
    if up_is_packed:
        up, up_scales, up_global, up_packing = native_arguments(up)
    if down_is_packed:
        down, down_scales, down_global, down_packing = native_arguments(down)
    if gate is not None:
        terms = up_bias, down_bias, up_a, up_b, down_a, down_b, up_scales, up_global, down_scales, down_global
        numbers = up_packing, down_packing, up_scale, down_scale, *gate
        return autograd.experts(hidden, up, down, ids, scores, *terms, numbers)

    routing = native.route(ids, up.shape[0])
    pre = autograd.up(hidden, up, up_bias, up_a, up_b, up_scales, up_global, *routing, up_packing, up_scale)
    if torch.is_grad_enabled():
        # Unused rows are uninitialised, and would reach the gradients of the function's own parameters.
        used = routing[1][:, None] >= 0
        act = torch.where(used, apply_gate(torch.where(used, pre, 0), activation, gated, interleaved), 0)
    else:
        act = apply_gate(pre, activation, gated, interleaved)
    terms_down = down_bias, down_a, down_b, down_scales, down_global
    return autograd.down(act, scores, down, *terms_down, *routing, down_packing, down_scale)
