"""Small calls of each op, for `hub-kernels verify` and the tests of the op contract."""

from collections.abc import Iterator

import torch

from ._runtime import ExampleCall
from .blocks import BLOCK, count_blocks


def example_calls(device: torch.device, length: int = 333) -> Iterator[ExampleCall]:
    heads, dim, blocks = 3, 36, count_blocks(length)

    def normal(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(shape, device=device, dtype=dtype)

    # Close scores may rank either way in another precision, so the choice is given, or made from exact sums.
    exact = tuple(torch.randint(-2, 3, (2, heads, BLOCK * blocks, 16), device=device).float() for _ in "qkv")
    yield "mra_attention", exact, {"num_blocks": 2 * blocks - 1, "diagonal_n_blocks": 1}
    yield "mra_select_blocks", exact[:2], {"num_blocks": 2 * blocks - 1, "first_n_blocks": 1}

    mask = torch.arange(length, device=device) < torch.tensor([[length], [length * 3 // 5]], device=device)
    chosen = {"num_blocks": 0, "selection": torch.rand(2, heads, blocks, blocks, device=device) < 0.3}
    for dtype, options in ((torch.bfloat16, chosen), (torch.half, {"num_blocks": 4096, "approx_mode": "sparse"})):
        yield "mra_attention", (*(normal(2, heads, length, dim, dtype=dtype) for _ in "qkv"), mask), options

    blocks, tiles = 5, length // 10
    indices = torch.randint(blocks**2, (heads, tiles), device=device)
    dense, sparse = normal(heads, blocks, dim, BLOCK), normal(heads, tiles, BLOCK, BLOCK)
    yield "index_max", (normal(heads, BLOCK, tiles), indices, blocks, blocks), {}
    yield "mm_to_sparse", (dense, dense.flip(0), indices), {}
    yield "sparse_dense_mm", (sparse, indices, dense, blocks), {}
    yield "reduce_sum", (sparse, indices, blocks, blocks), {}
    yield "scatter", (normal(heads, blocks, BLOCK), indices, blocks), {}
