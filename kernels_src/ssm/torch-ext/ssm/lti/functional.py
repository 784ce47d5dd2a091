"""The time-invariant scan: checks its arguments and picks the way to run them."""

import torch
from torch import Tensor

from .._runtime import (
    KERNEL_FLOATS,
    NO_WORK,
    Obstacle,
    autocast,
    check_floats,
    checked_once,
    obstacle_to,
    runs_natively,
    without_autocast,
)
from ..precision import cast, precision_for
from . import reference
from .autograd import scan_system

MAX_STATES, MAX_CHANNELS = 1024, 64  # as in lti.h


def lti_scan(
    u: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, *, state: Tensor | None = None, return_state: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """A time-invariant system for each head: s[t] = a * s[t - 1] + b @ u[t] and y[t] = s[t] @ c + u[t] @ d.

    Args:
        u: [T, heads, B, L]. The native kernels take L up to 64.
        a: [heads, N], used in fp32. The native kernels take N up to 1024.
        b, c, d: [heads, N, L] twice and [heads, L, L], each in any floating-point dtype.
        state: [heads, B, N], the state before the first step. By default zero.
        return_state: also return the state after the last step, in fp32.

    Returns:
        y of the shape of `u`, in its dtype, or autocast's.
    """
    (u,) = autocast(u)
    obstacle = _check_system(u, a, b, c, d, state)
    precision = precision_for(u)
    a, state = cast(a, precision), cast(state, precision)
    if runs_natively("lti_scan", obstacle):
        b, c, d = (tensor.float() if tensor.dtype == torch.float64 else tensor for tensor in (b, c, d))
        y, last = scan_system(u, a, b, c, d, state)
    else:
        with without_autocast(u):
            y, last = reference.lti_scan(u, a, b, c, d, state)
    return (y, last) if return_state else y


@checked_once
def _check_system(u: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, state: Tensor | None) -> Obstacle:
    check_floats("u", u, ("steps", "heads", "batch", "channels"))
    _, heads, batch, channels = u.shape
    check_floats("a", a, (heads, "states"), u)
    states = a.shape[1]
    check_floats("b", b, (heads, states, channels), u)
    check_floats("c", c, (heads, states, channels), u)
    check_floats("d", d, (heads, channels, channels), u)
    if state is not None:
        check_floats("state", state, (heads, batch, states), u)
    if u.numel() == 0 or states == 0:
        return NO_WORK
    if states > MAX_STATES or channels > MAX_CHANNELS:
        return f"the kernels take at most {MAX_STATES} states and {MAX_CHANNELS} channels; use more and smaller heads"
    return obstacle_to(KERNEL_FLOATS, u, a, b, c, d, state)
