"""The five ops of tile_ops.py in plain PyTorch. The public functions have checked the arguments.

A tile whose index is out of range is sent to a spare block after the last, which holds zeros and is dropped.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ._runtime import is_transformed, read_values, without_autocast

MAX_OF_NOTHING = -1e5


def index_max(values: Tensor, indices: Tensor, query_blocks: int, key_blocks: int) -> tuple[Tensor, Tensor]:
    rows, _ = _split(indices, query_blocks, key_blocks)
    by_tile = values.mT
    maxima = values.new_full((values.shape[0], query_blocks + 1, values.shape[1]), MAX_OF_NOTHING)
    maxima = maxima.scatter_reduce(1, _spread(rows, by_tile), by_tile, "amax", include_self=False)[:, :-1]
    return maxima.flatten(1).contiguous(), _take(maxima, rows).mT.contiguous()


def mm_to_sparse(queries: Tensor, keys: Tensor, indices: Tensor) -> Tensor:
    rows, columns = _split(indices, queries.shape[1], keys.shape[1])
    with without_autocast(queries):
        return _take(keys, columns).mT @ _take(queries, rows)


def sparse_dense_mm(sparse: Tensor, indices: Tensor, dense: Tensor, query_blocks: int) -> Tensor:
    rows, columns = _split(indices, query_blocks, dense.shape[1])
    with without_autocast(sparse):
        return _add_up(_take(dense, columns) @ sparse, rows, query_blocks)


def reduce_sum(sparse: Tensor, indices: Tensor, query_blocks: int, key_blocks: int) -> Tensor:
    rows, _ = _split(indices, query_blocks, key_blocks)
    return _add_up(sparse.sum(2), rows, query_blocks)


def scatter(dense: Tensor, indices: Tensor, key_blocks: int) -> Tensor:
    rows, _ = _split(indices, dense.shape[1], key_blocks)
    return _take(dense, rows)[:, :, None].repeat(1, 1, dense.shape[2], 1)


def _split(indices: Tensor, query_blocks: int, key_blocks: int) -> tuple[Tensor, Tensor]:
    """The query block and the key block of each tile."""
    indices, pairs, step = indices.long(), query_blocks * key_blocks, max(key_blocks, 1)
    in_range = (indices >= 0) & (indices < pairs)
    # vmap has no rule for an assertion.
    if indices.is_cpu and (not is_transformed() or read_values(in_range.all()) is False):
        advice = "expected indices from 0 to query_blocks * key_blocks - 1, got one outside that range"
        torch._assert_async(in_range.all(), advice)
    return torch.where(in_range, indices // step, query_blocks), torch.where(in_range, indices % step, key_blocks)


def _spread(blocks: Tensor, like: Tensor) -> Tensor:
    """[heads, tiles] -> [heads, tiles, ...], with the other axes of `like`."""
    return blocks[(..., *[None] * (like.dim() - 2))].expand(*blocks.shape, *like.shape[2:])


def _take(by_block: Tensor, blocks: Tensor) -> Tensor:
    with_spare = F.pad(by_block, (0, 0) * (by_block.dim() - 2) + (0, 1))
    return with_spare.gather(1, _spread(blocks, by_block))


def _add_up(by_tile: Tensor, rows: Tensor, query_blocks: int) -> Tensor:
    sums = by_tile.new_zeros((by_tile.shape[0], query_blocks + 1, *by_tile.shape[2:]))
    return sums.scatter_add(1, _spread(rows, by_tile), by_tile)[:, :-1].contiguous()
