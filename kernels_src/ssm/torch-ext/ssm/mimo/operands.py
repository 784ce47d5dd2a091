"""The operands of the selective scan, and their shapes."""

from typing import NamedTuple

import torch
from torch import Tensor


class Inputs(NamedTuple):
    """The tensors that `mimo_scan` takes. Those of `mimo_step` lack the axis T."""

    x: Tensor  # [B, T, H, P]
    b: Tensor  # [B, T, R, G, N]
    c: Tensor
    dt: Tensor  # [B, T, H]
    log_decay: Tensor
    trap: Tensor | None
    omega: Tensor | None  # [B, T, H, K]
    z: Tensor | None  # [B, T, H, P]
    b_bias: Tensor | None  # [H, R, N]
    c_bias: Tensor | None
    w_x: Tensor | None  # [H, R, P]
    w_z: Tensor | None
    w_o: Tensor | None
    skip: Tensor | None  # [H]
    norm_w: Tensor | None  # [H, P]


class Recurrence(NamedTuple):
    """A scan with one term. With X the sum over the ranks of outer(v, k), a token reads and then leaves

        exp(log_decay) * U + now * X        exp(log_decay) * U + later * X

    All but x, z, b, c and omega are in the precision of the state.
    """

    x: Tensor
    z: Tensor | None
    b: Tensor
    c: Tensor
    log_decay: Tensor  # -inf where a packed sequence begins
    now: Tensor | None  # None means dt
    later: Tensor | None
    b_bias: Tensor | None
    c_bias: Tensor | None
    w_x: Tensor | None
    w_z: Tensor | None
    w_o: Tensor | None
    skip: Tensor | None
    norm_w: Tensor | None
    omega: Tensor | None
    dt: Tensor
    start: Tensor | None  # the phase before the first token
    first: Tensor | None  # U before the first token
    restarts: Tensor | None  # bool [B, T]: where the phase begins again, which is never at token 0
    bounds: Tensor | None  # int64 [B, S + 1], with `restarts`: the boundaries. y is zero from the last on


class Scanned(NamedTuple):
    """What a `Recurrence` gives. The last two are there only on request, and the phase only with omega."""

    y: Tensor
    last: Tensor | None = None
    phase: Tensor | None = None


class MimoState(NamedTuple):
    """What one call of `mimo_scan` or `mimo_step` hands to the next, in float32.

    In an argument, `phase` may be None without `omega`, and `k_prev` and `x_prev` without `trap`.
    """

    phase: Tensor  # [B, H, K]
    state: Tensor  # [B, H, P, N]
    k_prev: Tensor  # [B, R, H, N]
    x_prev: Tensor  # [B, H, P]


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


def state_shapes_for(inputs: Inputs) -> list[tuple[int, ...]]:
    batch, (heads, width) = inputs.x.shape[0], inputs.x.shape[-2:]
    rank, _, states = inputs.b.shape[-3:]
    angles = 0 if inputs.omega is None else inputs.omega.shape[-1]
    return [(batch, heads, angles), (batch, heads, width, states), (batch, rank, heads, states), (batch, heads, width)]
