from collections.abc import Iterator

import torch

from . import Call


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


def _conv(device: torch.device) -> Iterator[Call]:
    boundaries = torch.tensor([[0, 2, 200, 333], [0, 150, 150, 300]], device=device)
    for dtype, channels in ((torch.float32, 70), (torch.bfloat16, 200), (torch.float16, 33)):
        x = torch.randn(2, 333, channels, device=device, dtype=dtype).mT
        weight, bias = torch.randn(channels, 4, device=device), torch.randn(channels, device=device)
        yield "causal_conv1d", (x, weight, bias), {"activation": "silu", "cu_seqlens": boundaries}
        yield "causal_conv1d", (x[..., :1], weight), {"state": torch.randn_like(x[..., :4])}


def calls(device: torch.device) -> Iterator[Call]:
    yield from _mimo(device)
    yield from _lti(device)
    yield from _conv(device)
