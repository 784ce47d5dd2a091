"""Small calls of each op, for `hub-kernels verify` and the tests of the op contract."""

from collections.abc import Iterator

import torch

from ._runtime import ExampleCall


def example_calls(device: torch.device, length: int = 333) -> Iterator[ExampleCall]:
    key_heads, heads, key_width, value_width = 2, 4, 16, 24

    def operands(dtype: torch.dtype, *tokens: int, channels: tuple[int, ...] = ()) -> tuple[torch.Tensor, ...]:
        q, k = (torch.randn(*tokens, key_heads, key_width, device=device).div(6).to(dtype) for _ in "qk")
        v = torch.randn(*tokens, heads, value_width, device=device, dtype=dtype)
        g = -torch.rand(*tokens, heads, *channels, device=device) / 4
        return q, k, v, g, torch.rand(*tokens, heads, device=device)

    yield "gated_delta_rule", operands(torch.bfloat16, 2, length), {"normalize_qk": True}

    # A short sequence, an empty one and unused positions.
    bounds = torch.tensor([0, 2, 2, length - 3], device=device)
    state = torch.randn(3, heads, key_width, value_width, device=device)
    packed = {"state": state, "cu_seqlens": bounds, "return_state": True}
    yield "gated_delta_rule", operands(torch.float32, 1, length, channels=(key_width,)), packed

    yield "gated_delta_step", (*operands(torch.float16, 3), state), {"normalize_qk": True}
