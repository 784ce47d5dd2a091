"""Small calls of the ops, for `hub-kernels verify` and the tests of the op contract."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ._runtime import ExampleCall


def example_calls(device: torch.device, length: int = 333) -> Iterator[ExampleCall]:
    """The 16-bit calls have short windows, with which even the gradient of q has the same bits on every run."""

    def operands(dtype: torch.dtype, size: int, cached: int = 0) -> tuple[Tensor, ...]:
        shapes = (2, 4, length, size), (2, 2, cached + length, size), (2, 2, cached + length, size), (4,)
        return tuple(torch.randn(shape, device=device, dtype=dtype) for shape in shapes)

    yield "sink_attention", operands(torch.bfloat16, 64), {"window": 16}
    key_mask = torch.rand(2, 5 + length, device=device) < 0.7
    yield "sink_attention", operands(torch.float32, 24, cached=5), {"key_mask": key_mask}
    cu_seqlens = torch.tensor([0, 1, 1, length // 2, length, 2 * length], device=device)
    yield "sink_attention", operands(torch.half, 32), {"window": 9, "cu_seqlens": cu_seqlens}

    q, keys, values, sinks = operands(torch.bfloat16, 72, cached=5)
    k, v, _ = keys[:, :, :3].flip(0).unbind(2)
    step = q[:, :, 0].clone(), k.clone(), v.clone(), keys, values, torch.tensor(length, device=device)
    yield "decode_attention", step, {"sinks": sinks, "key_mask": key_mask}
