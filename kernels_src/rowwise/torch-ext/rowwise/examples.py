"""Small calls of each op, for `hub-kernels verify` and the tests of the op contract."""

from collections.abc import Iterator

import torch

from ._runtime import ExampleCall
from ._runtime.gates import ClampedGate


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
    yield from _decoder_calls(device, length)


def _decoder_calls(device: torch.device, length: int) -> Iterator[ExampleCall]:
    def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.randn(shape, device=device, dtype=dtype)

    x, other, weight = randn(2, length, 192), randn(2, length, 192), randn(192)
    yield "rms_norm", (x, weight), {}
    yield "rms_norm", (x, weight.float()), {"weight_offset": 1.0, "groups": 3, "gate": other, "gate_first": True}
    yield "add_rms_norm", (x, other, weight), {"scale": 0.25}
    yield "gated_activation", (x, other), {}
    yield "gated_activation", (4 * randn(length, 202, dtype=torch.float32), None, ClampedGate(3.0, 1.702, 1.0)), {}

    q, k = randn(2, length, 5, 32).transpose(1, 2), randn(2, length, 2, 32).transpose(1, 2)
    angles = randn(1, length, 32, dtype=torch.float32)
    norm = {"eps": 1e-6, "q_weight": randn(32), "k_weight": randn(32)}
    yield "rope", (q, k, angles.cos().bfloat16(), angles.sin().bfloat16()), norm
    yield "rope", (q, None, angles[..., :6].cos(), angles[..., :6].sin()), {"pairing": "adjacent", "rotary_dim": 12}

    yield "route", (randn(length, 60), 4), {"normalize": False}
    choice = {"bias": randn(64, dtype=torch.float32), "groups": 8, "top_groups": 3}
    yield "route", (randn(length, 64, dtype=torch.float32), 6), {"score": "sigmoid", "scale": 2.5, **choice}

    labels = torch.randint(-200, 1000, (2, length), device=device)
    yield "cross_entropy", (4 * randn(2, length, 1001), labels.where(labels >= 0, -100)), {}
    options = {"reduction": "none", "label_smoothing": 0.125, "scale": 3.0, "cap": 5.0}
    yield "cross_entropy", (randn(2, length, 1001, dtype=torch.float32), labels.abs()), options
