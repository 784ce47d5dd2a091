"""The native tile ops as autograd nodes. Each one's gradient is another of them."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._ops import ops


def _transposed(indices: Tensor, query_blocks: int, key_blocks: int) -> Tensor:
    """The same tiles with queries and keys swapped. One that is out of range stays so."""
    in_range = (indices >= 0) & (indices < query_blocks * key_blocks)
    return torch.where(in_range, indices % key_blocks * query_blocks + indices // key_blocks, -1)


class MmToSparse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, indices: Tensor) -> Tensor:
        ctx.save_for_backward(queries, keys, indices)
        out: Tensor = ops.mm_to_sparse(queries, keys, indices)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        queries, keys, indices = ctx.saved_tensors
        query_blocks, key_blocks = queries.shape[1], keys.shape[1]
        grad_keys = ops.sparse_dense_mm(grad.mT, _transposed(indices, query_blocks, key_blocks), queries, key_blocks)
        return ops.sparse_dense_mm(grad, indices, keys, query_blocks), grad_keys, None


class SparseDenseMm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sparse: Tensor, indices: Tensor, dense: Tensor, query_blocks: int) -> Tensor:
        ctx.save_for_backward(sparse, indices, dense)
        out: Tensor = ops.sparse_dense_mm(sparse, indices, dense, query_blocks)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor, None]:
        sparse, indices, dense = ctx.saved_tensors
        key_blocks = dense.shape[1]
        grad_dense = ops.sparse_dense_mm(sparse.mT, _transposed(indices, grad.shape[1], key_blocks), grad, key_blocks)
        return ops.mm_to_sparse(grad, dense, indices), None, grad_dense, None


class ReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sparse: Tensor, indices: Tensor, query_blocks: int, key_blocks: int) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.key_blocks = key_blocks
        out: Tensor = ops.reduce_sum(sparse, indices, query_blocks, key_blocks)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return ops.scatter(grad, *ctx.saved_tensors, ctx.key_blocks), None, None, None


class Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dense: Tensor, indices: Tensor, key_blocks: int) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.blocks = dense.shape[1], key_blocks
        out: Tensor = ops.scatter(dense, indices, key_blocks)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ops.reduce_sum(grad, *ctx.saved_tensors, *ctx.blocks), None, None
