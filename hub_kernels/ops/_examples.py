"""Small calls of the shipped kernels for `hub-kernels verify`, as other kernels give them in `example_calls`."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

Call = tuple[str, tuple[Any, ...], dict[str, Any]]  # the name of a function in the kernel's package, and its arguments


def _moe(device: torch.device) -> Iterator[Call]:
    experts, width, inner, top_k = 8, 136, 72, 2
    for dtype in (torch.bfloat16, torch.float16 if device.type == "cuda" else torch.float32):
        up = (torch.randn(experts, 2 * inner, width, device=device) / width**0.5).to(dtype)
        down = (torch.randn(experts, width, inner, device=device) / inner**0.5).to(dtype)
        for tokens in (1, 333):  # Decode and prefill take different paths.
            hidden = torch.randn(tokens, width, device=device, dtype=dtype)
            weights, index = torch.rand(tokens, experts, device=device).topk(top_k)
            yield "moe_experts", (hidden, up, down, index, weights.to(dtype)), {}
        yield "transpose_experts", (up,), {}


def _mra(device: torch.device) -> Iterator[Call]:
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


def _mimo(device: torch.device) -> Iterator[Call]:
    batch, length, heads, width, groups, states, angles = 2, 333, 4, 24, 2, 32, 8

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device)

    for rank, dtype in ((1, torch.bfloat16), (4, torch.float16 if device.type == "cuda" else torch.float32)):
        x, z = normal(2, batch, length, heads, width).to(dtype)
        b, c = (normal(2, batch, length, rank, groups, states) / states**0.25).to(dtype)
        dt = torch.rand(batch, length, heads, device=device) / 4
        weights = {name: normal(heads, rank, width) for name in ("w_x", "w_z", "w_o")}
        weights |= {"b_bias": normal(heads, rank, states), "skip": normal(heads), "norm_w": normal(heads, width)}
        inputs = (x, b, c, dt, -dt / 4)
        optional = {"z": z, "trap": normal(*dt.shape), "omega": normal(*dt.shape, angles)}
        yield "mimo_scan", inputs, {}
        yield "mimo_scan", inputs, optional | weights
        shapes = ((heads, angles), (heads, width, states), (rank, heads, states), (heads, width))
        state = tuple(normal(batch, *shape) for shape in shapes)
        first = {name: tensor[:, 0] for name, tensor in optional.items()}
        yield "mimo_step", (*(tensor[:, 0] for tensor in inputs), state), first | weights


def _lti(device: torch.device) -> Iterator[Call]:
    steps, heads, batch, states, channels = 333, 3, 5, 20, 10
    a, state = torch.rand(heads, states, device=device), torch.randn(heads, batch, states, device=device)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        u = torch.randn(steps, heads, batch, channels, device=device, dtype=dtype)
        b, c, d = (
            torch.randn(heads, rows, channels, device=device, dtype=dtype) for rows in (states, states, channels)
        )
        yield "lti_scan", (u, a, b, c, d), {"state": state, "return_state": True}
    for decay in (a[0], torch.polar(a[0], a[1])):
        drive = torch.randn(2, 10 * steps, states, device=device, dtype=decay.dtype)
        yield "diagonal_scan", (decay, drive), {"reverse": decay.is_complex()}


def _ssm(device: torch.device) -> Iterator[Call]:
    yield from _mimo(device)
    yield from _lti(device)


EXAMPLE_CALLS: dict[str, Callable[[torch.device], Iterator[Call]]] = {"moe": _moe, "mra": _mra, "ssm": _ssm}
