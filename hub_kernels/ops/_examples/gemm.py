from collections.abc import Iterator

import torch

from . import Call


def calls(device: torch.device) -> Iterator[Call]:
    rows, width, labels = 37, 136, 5003
    positives = torch.randint(-1, labels, (rows, 5), device=device)
    bias = torch.randn(labels, device=device) - 4
    for dtype in (torch.bfloat16, torch.float16):
        x = torch.randn(rows, width, device=device, dtype=dtype)
        weight = (torch.randn(labels, width, device=device) / width**0.5).to(dtype)
        grads = torch.randn(rows, labels, device=device, dtype=dtype)
        yield "gemm", (x, weight.T), {"sigmoid": True}
        yield "gemm", (grads, weight), {"out_dtype": torch.float32}  # The sums over the labels are split.
        yield "gemm", (grads.T, x, torch.randn_like(weight)), {"alpha": -0.1, "beta": 0.9}
        yield "linear_bce", (x, weight, positives, bias), {"reduction": "none"}
