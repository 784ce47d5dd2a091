"""Argument checks, shared by the native path and the reference."""

import operator

import torch
from torch import Tensor

from . import native
from ._runtime import NO_WORK, Obstacle, check_dtype, check_floats, check_tensor, checked_once, obstacle_to, show
from .blocks import BLOCK, MAX_BLOCKS, count_blocks
from .masks import refuse_pairs
from .reference import Budget

MAX_LENGTH = MAX_BLOCKS * BLOCK


@checked_once
def check_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, selection: Tensor | None, counts: tuple[int, int, int]
) -> tuple[Obstacle, Budget]:
    check_floats("q", q, ("batch", "heads", "length", "dim"))
    batch, heads, length, dim = q.shape
    for name, tensor in (("k", k), ("v", v)):
        check_tensor(name, tensor, q.shape, q)
        check_dtype(name, tensor, [q.dtype], "cast it like q")
    if mask is not None:
        refuse_pairs(mask, batch, length)
        check_tensor("mask", mask, (batch, length), q)
    if dim == 0:
        raise ValueError(f"expected a head size of at least 1, got q of shape {show(q.shape)}")
    if length > MAX_LENGTH:
        raise ValueError(f"expected at most {MAX_LENGTH} positions, got {length}; split the sequence")
    if selection is not None:
        check_tensor("selection", selection, (batch, heads, count_blocks(length), count_blocks(length)), q)
        check_dtype("selection", selection, [torch.bool], "see mra_select_blocks")
    # Counts beyond these limits mean the same as the limits.
    budget = (
        min(checked_count("num_blocks", counts[0]), MAX_BLOCKS**2),
        min(checked_count("first_n_blocks", counts[1]), MAX_BLOCKS),
        min(checked_count("diagonal_n_blocks", counts[2]), 2 * MAX_BLOCKS),
    )

    obstacle = NO_WORK if q.numel() == 0 else obstacle_to(native.DTYPES, q, k, v, mask, selection)
    if obstacle is None and dim > native.MAX_DIM:
        obstacle = f"the kernels take head sizes of at most {native.MAX_DIM}; use more and smaller heads"
    return obstacle, budget


def checked_count(name: str, count: int) -> int:
    if not isinstance(count, (int, torch.SymInt)):
        # A tensor would have to be read back from its device.
        if isinstance(count, Tensor) or not hasattr(count, "__index__"):
            raise TypeError(f"expected {name} as an int, got {type(count).__name__}")
        count = operator.index(count)
    if count < 0:
        raise ValueError(f"expected {name} of at least 0, got {count}")
    return count
