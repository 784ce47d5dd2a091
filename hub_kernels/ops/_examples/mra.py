from collections.abc import Iterator

import torch

from . import Call


def calls(device: torch.device) -> Iterator[Call]:
    heads, length, dim, blocks, tiles = 3, 333, 40, 11, 29
    mask = torch.arange(length, device=device) < torch.tensor([[length], [200]], device=device)
    # Close scores may rank either way in another precision, so the choice is given, or made from exact sums.
    selection = torch.rand(2, heads, blocks, blocks, device=device) < 0.3
    exact = torch.randint(-2, 3, (3, 1, heads, 32 * blocks, 16), device=device).float()
    yield "mra_attention", tuple(exact), {"num_blocks": 3 * blocks, "diagonal_n_blocks": 1}
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        q, k, v = torch.randn(3, 2, heads, length, dim, device=device, dtype=dtype)
        yield "mra_attention", (q, k, v, mask), {"num_blocks": 0, "selection": selection}
        yield "mra_attention", (q, k, v, mask), {"num_blocks": blocks**2, "approx_mode": "sparse"}
    indices = torch.randint(blocks**2, (heads, tiles), device=device)
    dense, sparse = torch.randn(heads, blocks, dim, 32, device=device), torch.randn(heads, tiles, 32, 32, device=device)
    yield "index_max", (sparse[:, :, 0].mT, indices, blocks, blocks), {}
    yield "mm_to_sparse", (dense, dense.flip(0), indices), {}
    yield "sparse_dense_mm", (sparse, indices, dense, blocks), {}
    yield "reduce_sum", (sparse, indices, blocks, blocks), {}
    yield "scatter", (dense[:, :, 0], indices, blocks), {}
