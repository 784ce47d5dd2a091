"""Small calls of each op, for `hub-kernels verify` and the tests of the op contract."""

from collections.abc import Iterator

import torch

from ._runtime import ExampleCall


def example_calls(device: torch.device, length: int = 333) -> Iterator[ExampleCall]:
    # Each width takes another path.
    for dtype, shape in (
        (torch.float32, (3, length, 768)),
        (torch.bfloat16, (length, 1001)),
        (torch.half, (2, 70_000)),
    ):
        x = torch.randn(shape, device=device, dtype=dtype)
        weight, bias = (torch.randn(shape[-1], device=device, dtype=dtype) for _ in range(2))
        yield "layer_norm", (x, weight, bias), {}
        yield "softmax", (4 * x,), {}
    yield "layer_norm", (torch.randn(length, 64, device=device, dtype=torch.bfloat16),), {}
    yield "relu", (torch.randn(length, 1001, device=device, dtype=torch.bfloat16),), {}
