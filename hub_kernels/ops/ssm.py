"""The ops of the `ssm` kernel. `make ops` writes this file from that kernel's package."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._dispatch import forwarded


class MimoState(NamedTuple):
    """What one call of `mimo_scan` or `mimo_step` hands to the next, in float32.

    In an argument, `phase` may be None without `omega`, and `k_prev` and `x_prev` without `trap`.
    """

    phase: Tensor  # [B, H, K]
    state: Tensor  # [B, H, P, N]
    k_prev: Tensor  # [B, R, H, N]
    x_prev: Tensor  # [B, H, P]


@forwarded("ssm")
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


@forwarded("ssm")
def diagonal_scan(a: Tensor, drive: Tensor, *, state: Tensor | None = None, reverse: bool = False) -> Tensor:
    """Every state of s[t] = a * s[t - 1] + drive[t], real or complex.

    Args:
        a: [N], or [B, 1, N] for a value of its own in each sequence.
        drive: [B, T, N].
        state: [B, N], the state before the first step. By default zero.
        reverse: run from the last step to the first, so that s[t] = a * s[t + 1] + drive[t].

    Returns:
        [B, T, N]: complex if any operand is, and in single precision at least, also under autocast.
    """


@forwarded("ssm")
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


@forwarded("ssm")
def mimo_scan(
    x: Tensor,
    b: Tensor,
    c: Tensor,
    dt: Tensor,
    log_decay: Tensor,
    *,
    trap: Tensor | None = None,
    omega: Tensor | None = None,
    z: Tensor | None = None,
    b_bias: Tensor | None = None,
    c_bias: Tensor | None = None,
    w_x: Tensor | None = None,
    w_z: Tensor | None = None,
    w_o: Tensor | None = None,
    skip: Tensor | None = None,
    norm_w: Tensor | None = None,
    pairing: str = "split",
    state: Sequence[Tensor] | None = None,
    cu_seqlens: Tensor | None = None,
    return_state: bool = False,
) -> Any:
    """The selective scan of Mamba-3, and of Mamba-2 as its simplest case.

    The sizes are batch B, length T, heads H, width P, rank R, groups G, states N and angles K.

    Args:
        x: [B, T, H, P], the values.
        b, c: [B, T, R, G, N], which write and read the state, in the dtype of x. G divides H.
        dt, log_decay: [B, T, H], the step and the logarithm of the decay, which is at most 0.
        trap: [B, T, H], the logit of a token's share of its step. The token before has the rest, or without it none.
        omega: [B, T, H, K]. Each token turns K pairs of columns of b and c further by `pi * tanh(omega) * dt`.
        z: [B, T, H, P], the gate, in the dtype of x.
        b_bias, c_bias: [H, R, N], added before the rotation.
        w_x, w_z, w_o: [H, R, P], which take x and z to each rank, and the ranks to y. Absent means 1.
        skip: [H], the weight with which each rank's values pass the state by.
        norm_w: [H, P], the weight of an RMS norm of each rank's output, before the gate.
        pairing: angle j turns columns j and j + N / 2 if "split", and 2j and 2j + 1 if "adjacent".
        state: a `MimoState` to go on from. It is not changed.
        cu_seqlens: the boundaries of packed sequences, from 0 on: [S + 1] for a batch of 1, or [B, S + 1].
            Positions from the last boundary on are unused. `state` is that of a row's first sequence that has tokens,
            and the returned one that of its last.
        return_state: whether to return the state after the last token too.

    Returns:
        y [B, T, H, P] in the dtype of x, or autocast's; with `return_state`, y and a `MimoState`.
    """


def mimo_state(
    batch: int,
    heads: int,
    width: int,
    states: int,
    *,
    rank: int = 1,
    angles: int = 0,
    device: torch.device | str | None = None,
) -> MimoState:
    """The state before a sequence: zeros in float32."""

    def zeros(*sizes: int) -> Tensor:
        return torch.zeros(batch, *sizes, dtype=torch.float32, device=device)

    return MimoState(zeros(heads, angles), zeros(heads, width, states), zeros(rank, heads, states), zeros(heads, width))


@forwarded("ssm")
def mimo_step(
    x: Tensor,
    b: Tensor,
    c: Tensor,
    dt: Tensor,
    log_decay: Tensor,
    state: Sequence[Tensor],
    *,
    trap: Tensor | None = None,
    omega: Tensor | None = None,
    z: Tensor | None = None,
    b_bias: Tensor | None = None,
    c_bias: Tensor | None = None,
    w_x: Tensor | None = None,
    w_z: Tensor | None = None,
    w_o: Tensor | None = None,
    skip: Tensor | None = None,
    norm_w: Tensor | None = None,
    pairing: str = "split",
) -> Tensor:
    """One token of `mimo_scan`: the same arguments without the axis T, in any mix of dtypes.

    Updates `state` in place, and returns y [B, H, P] in the dtype of x, or autocast's. It has no gradient.
    """
