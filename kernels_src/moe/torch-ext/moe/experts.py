"""The experts layer: checks its arguments and picks the way to run them."""

import torch
from torch import Tensor

from . import native, reference
from ._ops import ops
from .autograd import Down, Up
from .checks import check_experts, check_rank
from .fallback import report_fallback
from .gates import NO_GATE, Activation, apply_gate, check_activation, gate_arguments
from .padding import pad_activation, pad_last, pad_up_features


def moe_experts(
    hidden: Tensor,
    up_proj: Tensor,
    down_proj: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    activation: Activation = "silu",
    gated: bool = True,
    interleaved: bool = False,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    """Run each token through its chosen experts and sum the results by weight.

    [T, H], [E, 2I, H] (or [E, I, H] if not gated), [E, H, I], [T, k], [T, k] -> [T, H].
    An id outside [0, E) adds nothing and gets no gradient.
    """
    check_rank("hidden", hidden, 2, "[tokens, hidden]")
    device_type = hidden.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        hidden, up_proj, down_proj = _cast(hidden, dtype), _cast(up_proj, dtype), _cast(down_proj, dtype)
        up_bias = None if up_bias is None else _cast(up_bias, dtype)
        down_bias = None if down_bias is None else _cast(down_bias, dtype)
    check_activation(activation, gated, interleaved)
    check_experts(hidden, up_proj, down_proj, top_k_index, top_k_weights, up_bias, down_bias, gated)

    if not _runs_natively(device_type, down_proj, top_k_index):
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

    (_, width, inner), step = down_proj.shape, native.WIDTH_STEP
    if width % step or inner % step:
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
    out: Tensor
    if callable(activation):
        routing = ops.route(ids, up_proj.shape[0])
        pre, _ = Up.apply(hidden, up_proj, up_bias, NO_GATE, *routing)
        if torch.is_grad_enabled():
            # Unused rows are uninitialised, and would reach the gradients of the function's own parameters.
            used = routing[1][:, None] >= 0
            act = torch.where(used, apply_gate(torch.where(used, pre, 0), activation, gated, interleaved), 0)
        else:
            act = apply_gate(pre, activation, gated, interleaved)
        out = Down.apply(act, down_proj, down_bias, scores, None, gate_arguments("identity", False, False), *routing)
        return out

    gate = gate_arguments(activation, gated, interleaved)
    if torch.is_grad_enabled() and _any_requires_grad(hidden, up_proj, down_proj, scores, up_bias, down_bias):
        routing = ops.route(ids, up_proj.shape[0])
        pre, act = Up.apply(hidden, up_proj, up_bias, gate, *routing)
        out = Down.apply(pre, down_proj, down_bias, scores, act, gate, *routing)
    else:
        out = ops.experts.default(hidden, up_proj, down_proj, ids, scores, up_bias, down_bias, *gate)
    return out


def _runs_natively(device_type: str, down_proj: Tensor, top_k_index: Tensor) -> bool:
    if native.DEVICE_TYPE is None or top_k_index.numel() == 0:
        return False
    obstacle = native.experts_obstacle(device_type, down_proj)
    if obstacle is not None:
        report_fallback("moe_experts", obstacle)
    return obstacle is None


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Autocast's rule for a matrix product. Anything else is left for the checks to refuse."""
    eligible = isinstance(tensor, Tensor) and tensor.dtype in (torch.float32, torch.bfloat16, torch.float16)
    return tensor.to(dtype) if eligible else tensor


def _any_requires_grad(*tensors: Tensor | None) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)
