"""The ops of the `delta` kernel. `make ops` writes this file from that kernel's package."""

from typing import Any

from torch import Tensor

from ._dispatch import forwarded


@forwarded("delta")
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


@forwarded("delta")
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
