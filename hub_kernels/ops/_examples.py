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


EXAMPLE_CALLS: dict[str, Callable[[torch.device], Iterator[Call]]] = {"moe": _moe}
