from collections.abc import Iterator

import torch

from . import Call


def calls(device: torch.device) -> Iterator[Call]:
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for shape in ((3, 37, 768), (5, 1001), (2, 70_000)):
            x = torch.randn(shape, device=device, dtype=dtype)
            weight, bias = torch.randn(2, shape[-1], device=device, dtype=dtype)
            yield "layer_norm", (x, weight, bias), {}
            yield "softmax", (4 * x,), {}
        yield "relu", (x,), {}
