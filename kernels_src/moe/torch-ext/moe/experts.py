"""The experts layer: checks its arguments and picks the way to run them."""

from collections.abc import Callable

import torch
from torch import Tensor

from . import autograd, native, reference
from ._runtime import autocast, runs_natively
from ._runtime.gates import ClampedGate, apply_gate
from .checks import check_experts
from .padding import pad_activation, pad_last, pad_up_features


def moe_experts(
    hidden: Tensor,
    up_proj: Tensor,
    down_proj: Tensor,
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
        down_proj: [E, H, I].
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
    hidden, up_proj, down_proj, up_bias, down_bias = autocast(hidden, up_proj, down_proj, up_bias, down_bias)
    obstacle, gate, needs_padding = check_experts(
        hidden, up_proj, down_proj, top_k_index, top_k_weights, up_bias, down_bias, activation, gated, interleaved
    )
    if not runs_natively("moe_experts", obstacle):
        return reference.moe_experts(
            hidden,
            up_proj,
            down_proj,
            top_k_index,
            top_k_weights,
            activation=activation,
            gated=gated,
            interleaved=interleaved,
            up_bias=up_bias,
            down_bias=down_bias,
        )

    if needs_padding:
        (_, width, inner), step = down_proj.shape, native.WIDTH_STEP
        return moe_experts(
            pad_last(hidden, step),
            pad_last(pad_up_features(up_proj, step, gated, interleaved), step),
            pad_last(pad_last(down_proj.mT, step).mT, step),
            top_k_index,
            top_k_weights,
            activation=pad_activation(activation, inner, step, gated, interleaved),
            gated=gated,
            interleaved=interleaved,
            up_bias=None if up_bias is None else pad_up_features(up_bias, step, gated, interleaved),
            down_bias=None if down_bias is None else pad_last(down_bias, step),
        )[:, :width].contiguous()

    ids = top_k_index if top_k_index.dtype == torch.int64 else top_k_index.long()
    scores = top_k_weights if top_k_weights.dtype in (hidden.dtype, torch.float32) else top_k_weights.float()
    if gate is not None:
        return autograd.experts(hidden, up_proj, down_proj, ids, scores, up_bias, down_bias, *gate)

    routing = native.route(ids, up_proj.shape[0])
    pre = autograd.up(hidden, up_proj, up_bias, *routing)
    if torch.is_grad_enabled():
        # Unused rows are uninitialised, and would reach the gradients of the function's own parameters.
        used = routing[1][:, None] >= 0
        act = torch.where(used, apply_gate(torch.where(used, pre, 0), activation, gated, interleaved), 0)
    else:
        act = apply_gate(pre, activation, gated, interleaved)
    return autograd.down(act, down_proj, down_bias, scores, *routing)
