"""Bad arguments get a message that says what was expected."""

import numpy as np
import pytest
import torch

from hub_kernels import ops

pytestmark = pytest.mark.cpu_only
X = torch.zeros(2, 3, 40, 8)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": X.tolist()}, TypeError, "q as a tensor, got list"),
        ({"v": None}, TypeError, "v as a tensor .*, got NoneType"),
        ({"q": X[0]}, ValueError, r"q of shape \[batch, heads, length, dim\], got \[3, 40, 8\]"),
        ({"k": X[:, :, :39]}, ValueError, r"k of shape \[2, 3, 40, 8\], got \[2, 3, 39, 8\]"),
        ({"v": X.half()}, TypeError, "v in torch.float32 like the first operand, got torch.float16"),
        ({"k": X.to("meta")}, ValueError, "k on cpu, got meta"),
        (dict.fromkeys("qkv", X.long()), TypeError, "got torch.int64"),
        (dict.fromkeys("qkv", X[..., :0]), ValueError, "head size of at least 1"),
        (
            dict.fromkeys("qkv", X[:, :, :1].expand(2, 3, 262_145, 8)),
            ValueError,
            "at most 262144 positions, got 262145",
        ),
        ({"mask": torch.ones(2, 1, 1, 40)}, ValueError, r"mask of shape \[2, 40\], got \[2, 1, 1, 40\]"),
        ({"mask": torch.ones(2, 40, device="meta")}, ValueError, "mask on cpu, got meta"),
        ({"num_blocks": -1}, ValueError, "num_blocks of at least 0, got -1"),
        ({"num_blocks": 2.0}, TypeError, "num_blocks as an int, got float"),
        ({"first_n_blocks": torch.tensor(1)}, TypeError, "first_n_blocks as an int, got Tensor"),
        ({"diagonal_n_blocks": -3}, ValueError, "diagonal_n_blocks of at least 0"),
        ({"approx_mode": "dense"}, ValueError, "'full' or 'sparse', got 'dense'"),
        ({"selection": torch.ones(2, 3, 2, 2)}, TypeError, "selection in torch.bool"),
        ({"selection": torch.ones(2, 3, 1, 1).bool()}, ValueError, r"selection of shape \[2, 3, 2, 2\]"),
    ],
)
def test_attention(device, changes, error, message):
    with pytest.raises(error, match=message):
        ops.mra_attention(**{"q": X, "k": X, "v": X, "num_blocks": 2} | changes)


def test_numpy_numbers_are_taken(device):
    options = {"num_blocks": np.int64(3), "first_n_blocks": np.int32(1), "scale": np.float32(0.5)}
    assert ops.mra_select_blocks(X, X, **options).sum() == 2 * 3 * 3


def test_tile_ops(device, kernel):
    indices, sparse, dense = torch.zeros(2, 5, dtype=torch.int32), torch.zeros(2, 5, 32, 32), torch.zeros(2, 3, 7, 32)
    for op, arguments, error, message in (
        (kernel.index_max, (sparse[:, :, 0], indices, 3, 3), ValueError, r"\[heads, 32, tiles\], got \[2, 5, 32\]"),
        (kernel.mm_to_sparse, (dense, dense[:, :, :6], indices), ValueError, r"dense_B of shape \[2, blocks, 7, 32\]"),
        (kernel.mm_to_sparse, (dense, dense.half(), indices), TypeError, "dense_B in torch.float32"),
        (kernel.sparse_dense_mm, (sparse, indices[:, :4], dense, 3), ValueError, r"indices of shape \[2, 5\]"),
        (kernel.reduce_sum, (sparse, indices.float(), 3, 3), TypeError, "indices in int32 or int64"),
        (kernel.reduce_sum, (sparse, indices, 2**16, 2**15), ValueError, "at most 2147483647 pairs"),
        (kernel.scatter, (dense[:, :, 0], indices, -1), ValueError, "B_num_block of at least 0"),
    ):
        with pytest.raises(error, match=message):
            op(*arguments)


def test_native_ops_check_their_operands(device, kernel):
    native = kernel._ops.ops
    means, tokens = native.summarize(X, X, X, None)
    selection = native.select(means, tokens, 1.0, 2, 0, 0)
    attention = (X, X, X, means, tokens, selection, 1.0, True, False)
    _, log_sums, peaks = native.attend(*attention)
    for op, arguments, message in (
        (native.summarize, (X, X[:1], X, None), "k of shape"),
        (native.summarize, (X, X, X, torch.ones(2, 40)), "mask in Bool"),
        (native.summarize, (*[torch.zeros(1, 1, 4, 129)] * 3, None), "head size of at most 128"),
        (native.select, (means, tokens[:1], 1.0, 2, 0, 0), "tokens of shape"),
        (native.select, (means, tokens, 1.0, -2, 0, 0), "at least 0"),
        (native.attend, (X, X, X, means, tokens, selection[:, :2], 1.0, True, False), "selection of shape"),
        (native.attend_backward, (X, X, log_sums[..., :40], peaks, *attention), "log_sums of shape"),
        (native.scatter, (torch.zeros(2, 3, 32), tokens[:1], 3), "indices of shape"),
    ):
        with pytest.raises(RuntimeError, match=message):
            op(*arguments)
