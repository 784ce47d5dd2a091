"""The native tile ops as autograd nodes. Each one's gradient is another of them."""

from typing import Any

import torch
from torch import Tensor

from . import native, tile_reference
from ._runtime import differentiable


def _transposed(indices: Tensor, query_blocks: int, key_blocks: int) -> Tensor:
    """The same tiles with queries and keys swapped. One that is out of range stays so."""
    in_range = (indices >= 0) & (indices < query_blocks * key_blocks)
    return torch.where(in_range, indices % key_blocks * query_blocks + indices // key_blocks, -1)


class _MmToSparse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, indices: Tensor) -> Tensor:
        ctx.save_for_backward(queries, keys, indices)
        return native.mm_to_sparse(queries, keys, indices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        queries, keys, indices = ctx.saved_tensors
        query_blocks, key_blocks = queries.shape[1], keys.shape[1]
        grad_keys = native.sparse_dense_mm(grad.mT, _transposed(indices, query_blocks, key_blocks), queries, key_blocks)
        return native.sparse_dense_mm(grad, indices, keys, query_blocks), grad_keys, None

    @staticmethod
    def replay(ctx: Any, queries: Tensor, keys: Tensor, indices: Tensor) -> Tensor:
        return tile_reference.mm_to_sparse(queries, keys, indices)


class _SparseDenseMm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sparse: Tensor, indices: Tensor, dense: Tensor, query_blocks: int) -> Tensor:
        ctx.save_for_backward(sparse, indices, dense)
        ctx.query_blocks = query_blocks
        return native.sparse_dense_mm(sparse, indices, dense, query_blocks)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor, None]:
        sparse, indices, dense = ctx.saved_tensors
        key_blocks = dense.shape[1]
        grad_dense = native.sparse_dense_mm(
            sparse.mT, _transposed(indices, grad.shape[1], key_blocks), grad, key_blocks
        )
        return native.mm_to_sparse(grad, dense, indices), None, grad_dense, None

    @staticmethod
    def replay(ctx: Any, sparse: Tensor, indices: Tensor, dense: Tensor) -> Tensor:
        return tile_reference.sparse_dense_mm(sparse, indices, dense, ctx.query_blocks)


class _ReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sparse: Tensor, indices: Tensor, query_blocks: int, key_blocks: int) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.key_blocks = key_blocks
        return native.reduce_sum(sparse, indices, query_blocks, key_blocks)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return native.scatter(grad, ctx.saved_tensors[0], ctx.key_blocks), None, None, None

    @staticmethod
    def plain_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return tile_reference.scatter(grad, ctx.saved_tensors[0], ctx.key_blocks), None, None, None


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dense: Tensor, indices: Tensor, key_blocks: int) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.blocks = dense.shape[1], key_blocks
        return native.scatter(dense, indices, key_blocks)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return native.reduce_sum(grad, ctx.saved_tensors[0], *ctx.blocks), None, None

    @staticmethod
    def plain_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return tile_reference.reduce_sum(grad, ctx.saved_tensors[0], *ctx.blocks), None, None


mm_to_sparse = differentiable("mm_to_sparse", _MmToSparse, native.mm_to_sparse)
sparse_dense_mm = differentiable("sparse_dense_mm", _SparseDenseMm, native.sparse_dense_mm)
reduce_sum = differentiable("reduce_sum", _ReduceSum, native.reduce_sum)
scatter = differentiable("scatter", _Scatter, native.scatter)
