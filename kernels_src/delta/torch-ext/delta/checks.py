"""The checks of both ops' arguments."""

import math

import torch
from torch import Tensor

from ._runtime import (
    KERNEL_FLOATS,
    NO_WORK,
    Obstacle,
    check_dtype,
    check_floats,
    check_tensor,
    checked_once,
    obstacle_to,
    read_values,
    show,
)

MOST_WIDTH, MOST_COUNT = 256, 2**30  # as in delta.h


@checked_once
def check_operands(
    axes: tuple[str, ...],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float | None,
) -> Obstacle:
    """`axes` names those before the heads."""
    check_floats("q", q, (*axes, "key heads", "key size"))
    tokens, (key_heads, key_width) = tuple(q.shape[:-2]), q.shape[-2:]
    check_tensor("k", k, q.shape, q)
    check_tensor("v", v, (*tokens, "value heads", "value size"), q, "put the heads after the tokens")
    check_dtype("k", k, (q.dtype,), "cast it like q")
    check_dtype("v", v, (q.dtype,), "cast it like q")
    heads, value_width = v.shape[-2:]
    if key_heads == 0 or heads == 0 or key_width == 0 or value_width == 0 or heads % key_heads:
        raise ValueError(
            "expected value heads that are a multiple of the key heads, and sizes of at least 1, "
            f"got q {show(q.shape)} and v {show(v.shape)}"
        )
    by_channel = (key_width,) if isinstance(g, Tensor) and g.dim() == q.dim() else ()
    check_floats("g", g, (*tokens, heads, *by_channel), q, "give a decay for each value head, or for each of its rows")
    check_floats("beta", beta, (*tokens, heads), q)
    sequences = q.shape[0] if cu_seqlens is None else _count_sequences(cu_seqlens, q)
    if state is not None:
        check_floats("state", state, (sequences, heads, key_width, value_width), q, "give one for each sequence")
    if scale is not None and not isinstance(scale, int | float):
        raise TypeError(f"expected scale as a number, got {type(scale).__name__}")
    if math.prod(tokens) > MOST_COUNT or sequences * heads > MOST_COUNT:
        raise ValueError(
            f"expected at most 2^30 tokens, and as many heads in all sequences, got v {show(v.shape)}; split the batch"
        )

    if q.numel() == 0:
        return NO_WORK
    if key_width > MOST_WIDTH or value_width > MOST_WIDTH:
        return f"the kernels take head sizes of at most {MOST_WIDTH}"
    return obstacle_to(KERNEL_FLOATS, q, k, v, g, beta, state)


def _count_sequences(cu_seqlens: Tensor, q: Tensor) -> int:
    check_tensor("cu_seqlens", cu_seqlens, ("sequences + 1",), q)
    check_dtype("cu_seqlens", cu_seqlens, (torch.int32, torch.int64))
    if q.shape[0] != 1 or cu_seqlens.shape[0] < 2:
        raise ValueError(
            f"expected a batch of 1 and at least 2 bounds in cu_seqlens, got {q.shape[0]} and {cu_seqlens.shape[0]}; "
            "pack all sequences into one row"
        )
    return cu_seqlens.shape[0] - 1


def check_bounds(cu_seqlens: Tensor, length: int) -> None:
    """Only on the CPU: elsewhere, to read the values would be to wait for the device."""
    if not cu_seqlens.is_cpu or torch.compiler.is_compiling():
        return
    if read_values((cu_seqlens[0] != 0) | (cu_seqlens.diff() < 0).any() | (cu_seqlens[-1] > length)):
        raise ValueError(f"expected cu_seqlens to rise from 0 to at most {length}, got {cu_seqlens}")


def check_updatable(state: Tensor, q: Tensor) -> None:
    check_tensor("state", state, None)
    check_dtype(
        "state", state, (torch.promote_types(q.dtype, torch.float32),), "cast it once, as it is updated in place"
    )
    if not state.is_contiguous() and any(
        size > 1 and step == 0 for size, step in zip(state.shape, state.stride(), strict=True)
    ):
        raise ValueError("expected a state that can be updated in place, got an expanded one; clone it")
