"""Small calls of each op, for `hub-kernels verify` and the tests of the op contract."""

from collections.abc import Iterator

import torch

from ._runtime import ExampleCall
from ._runtime.formats import PackedWeight


def example_calls(device: torch.device, length: int = 37) -> Iterator[ExampleCall]:
    width, labels = 136, 5003
    positives = torch.randint(-1, labels, (length, 5), device=device)
    for dtype, reduction in ((torch.bfloat16, "none"), (torch.float16, "sum")):
        x = torch.randn(length, width, device=device, dtype=dtype)
        weight = (torch.randn(labels, width, device=device) / width**0.5).to(dtype)
        bias = torch.randn(labels, device=device) - 4
        yield "gemm", (x, weight.T), {"sigmoid": True}
        yield "linear_bce", (x, weight, positives, bias), {"reduction": reduction}
    grads = torch.randn(length, labels, device=device, dtype=dtype)
    yield "gemm", (grads, weight), {"out_dtype": torch.float32}  # The sums over the labels are split.
    yield "gemm", (grads.T, x, torch.randn_like(weight)), {"alpha": -0.1, "beta": 0.9}
    step = {"lr": torch.tensor(0.25, device=device), "seed": torch.tensor(3, device=device), "weight_decay": 0.125}
    yield "linear_bce_step", (x, weight, positives, bias), step

    # These logits are exact in 16 bits. Others are rounded, as a linear layer's are, which shows in an fp32 loss.
    x, weight, bias = x.round(), (16 * weight).round() / 16, bias.round()
    ids = positives[:, 0].clamp_min(0).where(positives[:, 1] % 4 > 0, -100)
    yield "linear_cross_entropy", (x.bfloat16(), weight.bfloat16(), ids), {}
    options = {"bias": bias, "reduction": "none", "label_smoothing": 0.125, "scale": 2.0, "cap": 10.0}
    yield "linear_cross_entropy", (x, weight, ids), options

    codes = torch.randint(256, (72, 160 // 2), device=device, dtype=torch.uint8)
    x, scales, bias = (torch.randn(shape, device=device).bfloat16() for shape in ((length, 160), (72, 5), (72,)))
    yield "packed_linear", (x, PackedWeight("int4", codes.view(torch.int32), scales / 64, (1, 32)), bias), {}
    scales, global_scale = torch.rand(72, 10, device=device).to(torch.float8_e4m3fn), torch.rand(2, device=device)
    yield "unpack", (PackedWeight("nvfp4", codes, scales, (1, 16), global_scale),), {}
