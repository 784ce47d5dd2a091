"""The causal depthwise convolution: checks its arguments and picks the way to run them."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._runtime import (
    KERNEL_FLOATS,
    NO_WORK,
    Obstacle,
    autocast,
    check_floats,
    check_tensor,
    checked_once,
    mark_written,
    needs_gradient,
    obstacle_to,
    runs_natively,
    show,
    without_autocast,
)
from ..boundaries import check_boundaries
from . import autograd, reference

MAX_WIDTH = 8  # kMostTaps in conv.h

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
    """A depthwise convolution in which each token sees itself and the W - 1 before it.

    Args:
        x: [B, C, T]. It is copied first unless its channels are adjacent in memory, as in a projection's output.
        weight, bias: [C, W] and [C], each in any floating-point dtype. The native kernels take W up to 8.
        activation: None, or "silu", also called "swish".
        state: [B, C, W - 1 or more], the inputs before x, the oldest first. It is updated in place. By default zero.
        cu_seqlens: the boundaries of packed sequences, as for `mimo_scan`.

    Returns:
        y [B, C, T] with adjacent channels, in the dtype of x, or autocast's.
    """
    (x,) = autocast(x)
    obstacle = _check(x, weight, bias, activation, state)
    if state is not None and not state.is_contiguous():
        _check_writable(state)
    x, boundaries = x.mT, None
    if cu_seqlens is not None:
        check_boundaries(cu_seqlens, x)
        boundaries = cu_seqlens if cu_seqlens.dim() == 2 else cu_seqlens[None]
    if obstacle == NO_WORK:  # The result depends on the parameters, so that each gets a gradient of zero.
        return (x * (weight.sum() + (0 if bias is None else bias.sum())).to(x.dtype)).mT

    operands = (x, weight, bias, boundaries, activation is not None)
    natively = runs_natively("causal_conv1d", obstacle)
    convolve = autograd.convolve if natively else reference.convolve
    if state is None:
        return convolve(*operands).mT
    if not natively or needs_gradient(x, weight, bias, state):
        return _after_state(convolve, state, *operands).mT
    mark_written(state)
    return autograd.causal_conv1d_update(*operands, state).mT


@checked_once
def _check(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, state: Tensor | None) -> Obstacle:
    check_floats("x", x, ("batch", "channels", "length"))
    check_floats("weight", weight, ("channels", "width"), x)
    (batch, channels, _), width = x.shape, weight.shape[1]
    if weight.shape[0] != channels or width == 0:
        raise ValueError(
            f"expected x [batch, channels, length] and weight [channels, width of 1 or more], got {show(x.shape)} "
            f"and {show(weight.shape)}; pass a projection's output as x.mT"
        )
    if bias is not None:
        check_floats("bias", bias, (channels,), x)
    if activation not in (None, "silu", "swish"):
        raise ValueError(f"expected activation None, 'silu' or 'swish', got {activation!r}; apply it to the result")
    if state is not None:
        check_tensor("state", state, ("batch", "channels", "slots"))
        check_floats("state", state, (batch, channels, max(state.shape[2], width - 1)), x)

    if x.numel() == 0:
        return NO_WORK
    if width > MAX_WIDTH:
        return f"the kernels take a width of at most {MAX_WIDTH}"
    if any(tensor is not None and tensor.dtype == torch.float64 for tensor in (weight, bias, state)):
        return "the kernels take float32, bfloat16 and float16, got an argument in float64; cast it"
    return obstacle_to(KERNEL_FLOATS, x, weight, bias, state)


def _check_writable(state: Tensor) -> None:
    if any(size > 1 and step == 0 for size, step in zip(state.shape, state.stride(), strict=True)):
        raise ValueError("expected a state that can be updated in place, got an expanded one; clone it")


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
    with without_autocast(x):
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
