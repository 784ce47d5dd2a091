"""What this build can run natively, and the shapes of its ops' results for tracing."""

import torch
from torch import Tensor

from ._ops import add_op_namespace_prefix, ops
from .blocks import BLOCK, count_blocks, count_words
from .fallback import report_fallback

_MAX_DIM = 128  # kMaxDim in mra.h

DEVICE_TYPE: str | None = None  # stays None in the build that is only the reference
if hasattr(ops, "attend"):
    _has_cuda = torch._C._dispatch_has_kernel_for_dispatch_key(add_op_namespace_prefix("attend"), "CUDA")
    DEVICE_TYPE = "cuda" if _has_cuda else "cpu"
DIM_STEP = 8 if DEVICE_TYPE == "cuda" else 1  # the native attention takes head sizes that are multiples of this


def takes(op: str, device_type: str, dtype: torch.dtype, dim: int = 1) -> bool:
    """Whether the call can run natively. A native build that can't run it reports why."""
    if DEVICE_TYPE is None:
        return False
    if device_type != DEVICE_TYPE:
        reason = f"this build is for {DEVICE_TYPE} tensors, got {device_type}; load the kernel for that device"
    elif dtype == torch.float64:
        reason = "the kernels take float32, bfloat16 and float16, got float64; cast the model"
    elif dim > _MAX_DIM:
        reason = f"the kernels take head sizes of at most {_MAX_DIM}; use more and smaller heads"
    else:
        return True
    report_fallback(op, reason)
    return False


def allows_tf32() -> bool:
    """Unlike the older `allow_tf32`, this attribute reflects both ways to choose, and never raises."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


# Read while tracing, like `report_fallback`. Dynamo guards each graph on this setting by itself.
allows_tf32._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _like_result(q: Tensor) -> Tensor:
    batch, heads, length, dim = q.shape
    return q.new_empty(batch, length, heads, dim)


def _summarize(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    batch, heads, length, dim = q.shape
    means = q.new_empty(3, batch, heads, count_blocks(length), dim, dtype=torch.float32)
    return means, q.new_empty(batch, count_blocks(length), dtype=torch.int32)


def _select(means: Tensor, tokens: Tensor, *_: object) -> Tensor:
    return tokens.new_empty((*means.shape[1:4], count_words(means.shape[3])))


def _attend(q: Tensor, k: Tensor, v: Tensor, means: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    batch, heads, blocks = means.shape[1:4]
    return _like_result(q), means.new_empty(batch, heads, blocks * BLOCK), means.new_empty(batch, heads, blocks)


def _attend_backward(grad_out: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return _like_result(grad_out), _like_result(grad_out), _like_result(grad_out)


def _attention(q: Tensor, *_: object) -> Tensor:
    return _like_result(q)


def _index_max(values: Tensor, indices: Tensor, query_blocks: int, key_blocks: int) -> tuple[Tensor, Tensor]:
    return values.new_empty(values.shape[0], query_blocks * BLOCK), values.new_empty(values.shape)


def _mm_to_sparse(queries: Tensor, keys: Tensor, indices: Tensor) -> Tensor:
    return queries.new_empty((*indices.shape, BLOCK, BLOCK))


def _sparse_dense_mm(sparse: Tensor, indices: Tensor, dense: Tensor, query_blocks: int) -> Tensor:
    return dense.new_empty(dense.shape[0], query_blocks, dense.shape[2], BLOCK)


def _reduce_sum(sparse: Tensor, indices: Tensor, query_blocks: int, key_blocks: int) -> Tensor:
    return sparse.new_empty(sparse.shape[0], query_blocks, BLOCK)


def _scatter(dense: Tensor, indices: Tensor, key_blocks: int) -> Tensor:
    return dense.new_empty((*indices.shape, BLOCK, BLOCK))


if DEVICE_TYPE is not None:
    for _fake in (
        *(_summarize, _select, _attend, _attend_backward, _attention),
        *(_index_max, _mm_to_sparse, _sparse_dense_mm, _reduce_sum, _scatter),
    ):
        torch.library.register_fake(add_op_namespace_prefix(_fake.__name__[1:]), _fake)
