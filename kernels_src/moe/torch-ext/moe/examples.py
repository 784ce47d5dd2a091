"""Small calls of each op, for `hub-kernels verify` and the tests of the op contract."""

from collections.abc import Iterator

import torch

from ._runtime import ExampleCall
from ._runtime.formats import PackedWeight
from ._runtime.gates import ClampedGate
from .weight import Weight


def example_calls(device: torch.device, length: int = 333) -> Iterator[ExampleCall]:
    experts, width, inner, top_k = 8, 136, 72, 2

    def layer(dtype: torch.dtype, tokens: int) -> tuple[torch.Tensor, ...]:
        up = torch.randn(experts, 2 * inner, width, device=device) / width**0.5
        down = torch.randn(experts, width, inner, device=device) / inner**0.5
        weights, index = torch.rand(tokens, experts, device=device).topk(top_k)
        hidden = torch.randn(tokens, width, device=device)
        return hidden.to(dtype), up.to(dtype), down.to(dtype), index, weights.to(dtype)

    dtype = torch.float16 if device.type == "cuda" else torch.float32
    yield "moe_experts", layer(torch.bfloat16, length), {}
    yield "moe_experts", layer(dtype, 1), {}  # Decoding takes another path.

    hidden, up, down, index, weights = layer(dtype, length)
    index[0, 0] = experts  # another rank's
    up_bias, down_bias = (torch.randn(experts, size, device=device, dtype=dtype) for size in (2 * inner, width))
    transposed = (hidden, up.mT.contiguous().mT, down.mT.contiguous().mT, index, weights.float())
    for activation in (ClampedGate(9.0, alpha=1.7, up_offset=1.0), _tanh_gate):
        options = {"activation": activation, "interleaved": True, "up_bias": up_bias, "down_bias": down_bias}
        yield "moe_experts", transposed, options

    def adapted(data: torch.Tensor, rank: int) -> Weight:
        """With factors in fp32, which lie in memory as PEFT keeps them."""
        a = torch.randn(experts, rank, data.shape[2], device=device) / data.shape[2] ** 0.5
        return Weight(data, a, torch.randn(data.shape[1], rank, experts, device=device).permute(2, 0, 1), 0.3)

    for tokens, gate in ((length, "silu"), (1, "silu"), (length, _tanh_gate)):
        hidden, up, down, *routing = layer(dtype if tokens == 1 else torch.bfloat16, tokens)
        yield "moe_experts", (hidden, adapted(up, 5), adapted(down, 24), *routing), {"activation": gate}
    yield "transpose_experts", (torch.randn(3, length, inner, device=device, dtype=torch.bfloat16),), {}

    width, inner = 160, 96  # Packed rows are multiples of 32.
    hidden, _, down, *routing = layer(torch.bfloat16, length)
    codes = torch.randint(256, (experts, 2 * inner, width // 2), device=device, dtype=torch.uint8)
    exponents = torch.randint(120, 124, (experts, 2 * inner, width // 32), device=device, dtype=torch.uint8)
    scales = torch.rand(experts, 2, 1, device=device) + 0.5
    in_fp4 = PackedWeight("mxfp4", codes, exponents, (1, 32))
    in_fp8 = PackedWeight("fp8", down.to(torch.float8_e4m3fn), scales, (128, 128))
    yield "moe_experts", (hidden, in_fp4, in_fp8, *routing), {}


def _tanh_gate(pre: torch.Tensor) -> torch.Tensor:
    return pre[:, 0::2].tanh() * pre[:, 1::2]
