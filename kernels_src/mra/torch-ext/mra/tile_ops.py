"""The five ops that transformers' own MRA code calls, with its signatures and layouts.

`indices` is int32 or int64 [heads, tiles]. Tile t pairs query block a = index // key_blocks with key block
b = index % key_blocks; i is a position in the former and j in the latter. The axis of heads is left out below.
An index out of range is an error on the CPU. Elsewhere its tile adds to nothing, and its own results are zero.
16-bit operands are computed in fp32, and autocast changes nothing.
"""

import torch
from torch import Tensor

from . import native, tile_autograd, tile_reference
from ._runtime import NO_WORK, check_dtype, check_floats, check_tensor, obstacle_to, runs_natively
from .blocks import BLOCK
from .checks import checked_count

_MAX_PAIRS = 2**31 - 1


def index_max(index_vals: Tensor, indices: Tensor, A_num_block: int, B_num_block: int) -> list[Tensor]:
    """[heads, 32, tiles] -> the maxima over each query block's tiles, as [heads, A * 32] and as [heads, 32, tiles].

    A block without tiles gets -1e5. The results shift a softmax, and carry no gradient.
    """
    check_tensor("index_vals", index_vals, ("heads", BLOCK, "tiles"))
    blocks = _check_tiles("index_vals", index_vals, indices, index_vals.shape[2], A_num_block, B_num_block)
    values = _widen(index_vals.detach())
    if _runs_natively("index_max", blocks, values, indices):
        maxima, by_tile = native.index_max(values, _narrow(indices), *blocks)
    else:
        maxima, by_tile = tile_reference.index_max(values, indices, *blocks)
    if index_vals.dtype == torch.float16:  # which can't hold -1e5
        maxima = torch.where(maxima == tile_reference.MAX_OF_NOTHING, torch.finfo(torch.float16).min, maxima)
    return [maxima.to(index_vals.dtype), by_tile.to(index_vals.dtype)]


def mm_to_sparse(dense_A: Tensor, dense_B: Tensor, indices: Tensor) -> Tensor:
    """out[t, j, i] = the sum over d of dense_A[a, d, i] * dense_B[b, d, j]."""
    check_tensor("dense_A", dense_A, ("heads", "blocks", "dim", BLOCK))
    check_tensor("dense_B", dense_B, (dense_A.shape[0], "blocks", dense_A.shape[2], BLOCK), dense_A)
    blocks = _check_tiles("dense_A", dense_A, indices, "tiles", dense_A.shape[1], dense_B.shape[1])
    check_dtype("dense_B", dense_B, [dense_A.dtype])
    queries, keys = _widen(dense_A), _widen(dense_B)
    if not _runs_natively("mm_to_sparse", blocks, queries, indices):
        return tile_reference.mm_to_sparse(queries, keys, indices).to(dense_A.dtype)
    return tile_autograd.mm_to_sparse(queries, keys, _narrow(indices)).to(dense_A.dtype)


def sparse_dense_mm(sparse_A: Tensor, indices: Tensor, dense_B: Tensor, A_num_block: int) -> Tensor:
    """out[a, d, i] = the sum over the tiles of a, and over j, of sparse_A[t, j, i] * dense_B[b, d, j]."""
    check_tensor("sparse_A", sparse_A, ("heads", "tiles", BLOCK, BLOCK))
    check_tensor("dense_B", dense_B, (sparse_A.shape[0], "blocks", "dim", BLOCK), sparse_A)
    blocks = _check_tiles("sparse_A", sparse_A, indices, sparse_A.shape[1], A_num_block, dense_B.shape[1])
    check_dtype("dense_B", dense_B, [sparse_A.dtype])
    sparse, dense = _widen(sparse_A), _widen(dense_B)
    if not _runs_natively("sparse_dense_mm", blocks, dense, indices):
        return tile_reference.sparse_dense_mm(sparse, indices, dense, blocks[0]).to(sparse_A.dtype)
    return tile_autograd.sparse_dense_mm(sparse, _narrow(indices), dense, blocks[0]).to(sparse_A.dtype)


def reduce_sum(sparse_A: Tensor, indices: Tensor, A_num_block: int, B_num_block: int) -> Tensor:
    """out[a, i] = the sum over the tiles of a, and over j, of sparse_A[t, j, i]."""
    check_tensor("sparse_A", sparse_A, ("heads", "tiles", BLOCK, BLOCK))
    blocks = _check_tiles("sparse_A", sparse_A, indices, sparse_A.shape[1], A_num_block, B_num_block)
    sparse = _widen(sparse_A)
    if not _runs_natively("reduce_sum", blocks, sparse, indices):
        return tile_reference.reduce_sum(sparse, indices, *blocks).to(sparse_A.dtype)
    return tile_autograd.reduce_sum(sparse, _narrow(indices), *blocks).to(sparse_A.dtype)


def scatter(dense_A: Tensor, indices: Tensor, B_num_block: int) -> Tensor:
    """out[t, j, i] = dense_A[a, i]."""
    check_tensor("dense_A", dense_A, ("heads", "blocks", BLOCK))
    blocks = _check_tiles("dense_A", dense_A, indices, "tiles", dense_A.shape[1], B_num_block)
    dense = _widen(dense_A)
    if not _runs_natively("scatter", blocks, dense, indices):
        return tile_reference.scatter(dense, indices, blocks[1]).to(dense_A.dtype)
    return tile_autograd.scatter(dense, _narrow(indices), blocks[1]).to(dense_A.dtype)


def _check_tiles(
    name: str, first: Tensor, indices: Tensor, tiles: int | str, query_blocks: int, key_blocks: int
) -> tuple[int, int]:
    """Returns the two counts of blocks."""
    check_floats(name, first, None)
    check_tensor("indices", indices, (first.shape[0], tiles), first)
    check_dtype("indices", indices, (torch.int32, torch.int64))
    query_blocks, key_blocks = checked_count("A_num_block", query_blocks), checked_count("B_num_block", key_blocks)
    if query_blocks * key_blocks > _MAX_PAIRS:
        raise ValueError(f"expected at most {_MAX_PAIRS} pairs of blocks, got {query_blocks} by {key_blocks}")
    return query_blocks, key_blocks


def _runs_natively(op: str, blocks: tuple[int, int], operand: Tensor, indices: Tensor) -> bool:
    empty = operand.numel() == 0 or indices.numel() == 0 or blocks[0] == 0 or blocks[1] == 0
    return runs_natively(op, NO_WORK if empty else obstacle_to(native.DTYPES, operand, indices))


def _widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _narrow(indices: Tensor) -> Tensor:
    """The CUDA kernels take int32, and an index must not wrap into their range."""
    return indices if indices.is_cpu or indices.dtype == torch.int32 else indices.clamp(-1, _MAX_PAIRS).int()
