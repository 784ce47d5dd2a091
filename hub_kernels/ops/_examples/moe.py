from collections.abc import Iterator

import torch

from . import Call


def calls(device: torch.device) -> Iterator[Call]:
    experts, width, inner, top_k = 8, 136, 72, 2
    for dtype in (torch.bfloat16, torch.float16 if device.type == "cuda" else torch.float32):
        up = (torch.randn(experts, 2 * inner, width, device=device) / width**0.5).to(dtype)
        down = (torch.randn(experts, width, inner, device=device) / inner**0.5).to(dtype)
        for tokens in (1, 333):  # Decode and prefill take different paths.
            hidden = torch.randn(tokens, width, device=device, dtype=dtype)
            weights, index = torch.rand(tokens, experts, device=device).topk(top_k)
            yield "moe_experts", (hidden, up, down, index, weights.to(dtype)), {}
        yield "transpose_experts", (up,), {}
