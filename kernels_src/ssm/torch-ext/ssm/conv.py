"""The causal depthwise convolution: checks its arguments and picks the way to run them."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

from . import conv_autograd, conv_reference, native
from ._ops import ops
from .arguments import autocast_dtype, cast, check_axes, check_floats, needs_gradient, show
from .mimo_checks import check_boundaries

MAX_WIDTH = 4  # kTaps in conv.h
_TOO_WIDE = f"the kernels take a width of at most {MAX_WIDTH}"
_DOUBLE = "the kernels take float32, bfloat16 and float16, got an argument in float64; cast it"

_Convolve = Callable[[Tensor, Tensor, Tensor | None, Tensor | None, bool], Tensor]


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """x [B, C, T] and weight [C, W] give y [B, C, T], whose channels are adjacent. `state` is updated in place."""
    _check(x, weight, bias, activation, state)
    device_type, x = x.device.type, x.mT
    boundaries = None
    if cu_seqlens is not None:
        check_boundaries(cu_seqlens, x)
        boundaries = cu_seqlens if cu_seqlens.dim() == 2 else cu_seqlens[None]
    autocast = autocast_dtype(device_type)
    if autocast is not None:
        x = cast(x, autocast)
    if x.numel() == 0:  # It depends on the parameters, so that each gets a gradient of zero.
        return (x * (weight.sum() + (0 if bias is None else bias.sum())).to(x.dtype)).mT

    operands = (x, weight, bias, boundaries, activation is not None)
    is_native = native.takes("causal_conv1d", device_type, x.dtype, _obstacle(weight, bias, state))
    convolve = conv_autograd.convolve if is_native else conv_reference.convolve
    if state is None:
        return convolve(*operands).mT
    if not is_native or needs_gradient((x, weight, bias, state)):
        return _after_state(convolve, state, *operands).mT
    y: Tensor = ops.causal_conv1d_update.default(*operands, state)
    if not torch.compiler.is_compiling():  # Autograd doesn't see the op write, and would use a saved state.
        torch.autograd.graph.increment_version(state)
    return y.mT


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, state: Tensor | None) -> None:
    check_axes("x", x, ("batch", "channels", "length"))
    check_axes("weight", weight, ("channels", "width"))
    (batch, channels, _), width, device = x.shape, weight.shape[1], x.device
    check_floats("x", x, x.shape, device)
    if weight.shape[0] != channels or width == 0:
        raise ValueError(
            f"expected x [batch, channels, length] and weight [channels, width of 1 or more], got {show(x.shape)} "
            f"and {show(weight.shape)}; pass a projection's output as x.mT"
        )
    check_floats("weight", weight, weight.shape, device)
    if bias is not None:
        check_floats("bias", bias, (channels,), device)
    if activation not in (None, "silu", "swish"):
        raise ValueError(f"expected activation None, 'silu' or 'swish', got {activation!r}; apply it to the result")
    if state is None:
        return
    check_axes("state", state, ("batch", "channels", "slots"))
    check_floats("state", state, (batch, channels, max(state.shape[2], width - 1)), device)
    if not state.is_contiguous() and any(
        n > 1 and step == 0 for n, step in zip(state.shape, state.stride(), strict=True)
    ):
        raise ValueError("expected a state that can be updated in place, got an expanded one; clone it")


def _obstacle(weight: Tensor, bias: Tensor | None, state: Tensor | None) -> str | None:
    if weight.shape[1] > MAX_WIDTH:
        return _TOO_WIDE
    for tensor in (weight, bias, state):
        if tensor is not None and tensor.dtype == torch.float64:
            return _DOUBLE
    return None


def _after_state(
    convolve: _Convolve,
    state: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    boundaries: Tensor | None,
    silu: bool,
) -> Tensor:
    """Puts the state's tokens before the row's, so that autograd can follow them and the update."""
    length, slots = x.shape[1], state.shape[2]
    dtype = torch.promote_types(x.dtype, state.dtype)
    with torch.autocast(x.device.type, enabled=False) if autocast_dtype(x.device.type) else nullcontext():
        joined = torch.cat([state.mT.to(dtype).contiguous(), x.to(dtype)], 1)
    if boundaries is None:
        latest = joined[:, length:]
    else:
        boundaries = boundaries.long().clamp(0, length)
        tokens = boundaries[:, -1:] + torch.arange(slots, device=x.device)
        boundaries = torch.where(boundaries > 0, boundaries + slots, 0)
        begin = torch.where(boundaries < boundaries[:, -1:], boundaries, 0).amax(1, keepdim=True)
        latest = joined.gather(1, tokens[..., None].expand(-1, -1, x.shape[2]))
        latest = torch.where((tokens >= begin)[..., None], latest, 0)
    y = convolve(joined, weight, bias, boundaries, silu)[:, slots:].to(x.dtype).contiguous()
    state.copy_(latest.mT)
    return y
