"""The gated delta rule and its step: each checks its arguments and picks the way to run them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import autograd, reference
from ._runtime import DEVICE_TYPE, autocast, mark_written, needs_gradient, runs_natively
from .checks import check_bounds, check_operands, check_updatable

WIDTH_STEP = 8 if DEVICE_TYPE == "cuda" else 1  # kCudaWidthStep in delta.h


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    normalize_qk: bool = False,
    scale: float | None = None,
    state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    return_state: bool = False,
) -> Any:
    """The linear attention of Gated DeltaNet, and of KDA. Each value head has a state S [K, V], and for each token:

        S = exp(g) * S
        S = S + beta * outer(k, v - k @ S)
        y = scale * q @ S

    Args:
        q, k: [B, T, Hk, K]. The native kernels take head sizes up to 256.
        v: [B, T, Hv, V], in the dtype of q. Each key head serves Hv / Hk adjacent value heads.
        g: the logarithm of the decay, from -inf to 0: [B, T, Hv], or for KDA [B, T, Hv, K].
        beta: [B, T, Hv], the strength of the update.
        normalize_qk: whether to divide q and k by `sqrt(their sum of squares + 1e-6)` first.
        scale: by default `K ** -0.5`.
        state: [N, Hv, K, V], from which each of the N sequences goes on. It is not changed. By default zero.
        cu_seqlens: [N + 1], the boundaries of sequences that are packed into a batch of 1, from 0 on.
            Positions from the last boundary on are unused, and get zeros. Without it, each row is a sequence.
        return_state: whether to return each sequence's state after its last token too.

    Returns:
        y [B, T, Hv, V] in the dtype of q, or autocast's; with `return_state`, y and the states in float32.
    """
    q, k, v = autocast(q, k, v)
    obstacle = check_operands(("batch", "length"), q, k, v, g, beta, state, cu_seqlens, scale)
    if cu_seqlens is not None:
        check_bounds(cu_seqlens, q.shape[1])
    arguments = (q, k, v, g, beta, state, cu_seqlens, bool(normalize_qk), _scale_for(q, scale))
    if runs_natively("gated_delta_rule", obstacle):
        y, last = _natively(*arguments, bool(return_state))
    else:
        y, last = reference.delta_rule(*arguments)
    return (y, last) if return_state else y


def gated_delta_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    normalize_qk: bool = False,
    scale: float | None = None,
) -> Tensor:
    """One token of `gated_delta_rule`: the same arguments without the axis T.

    Updates `state`, which is float32 [B, Hv, K, V], in place. Returns y [B, Hv, V] in the dtype of q, or autocast's.
    """
    q, k, v = autocast(q, k, v)
    obstacle = check_operands(("batch",), q, k, v, g, beta, state, None, scale)
    check_updatable(state, q)
    settings = (bool(normalize_qk), _scale_for(q, scale))
    natively = runs_natively("gated_delta_step", obstacle)
    if natively and not (q.shape[2] % WIDTH_STEP or v.shape[2] % WIDTH_STEP or needs_gradient(q, k, v, g, beta, state)):
        mark_written(state)
        return autograd.delta_step(q, k, v, g.float(), beta.float(), state, *settings)
    # Autograd saves the copy, so it can follow the update.
    arguments = (q[:, None], k[:, None], v[:, None], g[:, None], beta[:, None], state.clone(), None, *settings)
    y, last = _natively(*arguments, True) if natively else reference.delta_rule(*arguments)
    state.copy_(last)
    return y[:, 0]


def _scale_for(q: Tensor, scale: float | None) -> float:
    return q.shape[-1] ** -0.5 if scale is None else float(scale)


def _natively(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    *settings: Any,
) -> tuple[Tensor, Tensor]:
    """Heads of a size that the kernels don't take are padded with zeros, which change nothing."""
    key_width, value_width = q.shape[3], v.shape[3]
    rows, columns = -key_width % WIDTH_STEP, -value_width % WIDTH_STEP
    if rows or columns:
        q, k, v = F.pad(q, (0, rows)), F.pad(k, (0, rows)), F.pad(v, (0, columns))
        g = F.pad(g, (0, rows)) if g.dim() == 4 else g
        state = None if state is None else F.pad(state, (0, columns, 0, rows))
    state, bounds = None if state is None else state.float(), None if cu_seqlens is None else cu_seqlens.to(torch.int32)
    y, last = autograd.run(q, k, v, g.float(), beta.float(), state, bounds, *settings)
    if rows or columns:
        return y[..., :value_width].contiguous(), last[..., :key_width, :value_width].contiguous()
    return y, last
