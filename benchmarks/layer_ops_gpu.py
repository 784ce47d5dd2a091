"""Times the small ops of a decoder's layer on an NVIDIA GPU, in milliseconds with a cold L2.

    python benchmarks/layer_ops_gpu.py
    python benchmarks/layer_ops_gpu.py --tokens 4096 --dtype float32

Each call runs in a CUDA graph. Its bytes are one read of each large input and one write of each large result, and a
share compares them with the bandwidth of a 1 GiB copy.
"""

import argparse
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from gpu_timing import copy_bytes_per_ms, graph_ms, row
from torch import Tensor

from hub_kernels import ops


class Case(NamedTuple):
    name: str
    op: Callable[..., Any]
    inputs: list[Tensor]
    reread: float  # how many of the inputs' bytes the backward pass reads again, as a share


def cases(tokens: int, dtype: torch.dtype) -> Iterator[Case]:
    def random(*shape: int) -> Tensor:
        return torch.randn(shape, device="cuda", dtype=dtype)

    for width in (2048, 2880, 4096, 8192):
        x, weight = random(tokens, width), random(width)
        yield Case(f"rms_norm {width}", ops.rms_norm, [x, weight], 1)
        yield Case(f"add_rms_norm {width}", ops.add_rms_norm, [x, random(tokens, width), weight], 0)
    yield Case("rms_norm of 32 heads", ops.rms_norm, [random(tokens, 32, 128), random(128)], 1)
    gated = [random(tokens, 4096), random(4096), random(tokens, 4096)]
    yield Case("rms_norm 4096, gated", lambda x, weight, gate: ops.rms_norm(x, weight, gate=gate), gated, 1)
    for heads, groups, size, table in ((32, 8, 128, 128), (64, 8, 64, 32)):
        q, k = (random(1, tokens, count, size).transpose(1, 2) for count in (heads, groups))
        rope = functools.partial(ops.rope, cos=random(1, tokens, table), sin=random(1, tokens, table))
        yield Case(f"rope {heads} + {groups} x {size}", rope, [q, k], 0)
        yield Case(
            f"rope {heads} + {groups} x {size}, normed",
            lambda q, k, first, second, rope=rope: rope(q, k, eps=1e-6, q_weight=first, k_weight=second),
            [q, k, random(size), random(size)],
            1,
        )
    for name in ("silu", "gelu_tanh"):
        gate = functools.partial(ops.gated_activation, activation=name)
        yield Case(f"gated_activation 14336, {name}", gate, [random(tokens, 14336), random(tokens, 14336)], 1)
    yield Case("route 8 of 128", lambda logits: ops.route(logits, 8)[1], [random(tokens, 128)], 1)
    labels = torch.randint(151936, (tokens // 4,), device="cuda")
    loss = functools.partial(ops.cross_entropy, labels=labels)
    yield Case("cross_entropy 151936, a quarter of the tokens", loss, [random(tokens // 4, 151936)], 1)


def results_of(case: Case, inputs: list[Tensor]) -> tuple[Tensor, ...]:
    results = case.op(*inputs)
    return results if isinstance(results, tuple) else (results,)


def measure(case: Case, peak: float) -> None:
    leaves = [tensor.detach().requires_grad_() for tensor in case.inputs]
    grads = [torch.randn_like(result) for result in results_of(case, case.inputs)]
    forward = graph_ms(lambda: case.op(*case.inputs))
    both = graph_ms(lambda: torch.autograd.grad(results_of(case, leaves), leaves, grads))
    read, written = (sum(tensor.nbytes for tensor in tensors) for tensors in (case.inputs, grads))
    shares = (read + written) / forward / peak, ((2 + case.reread) * read + 2 * written) / both / peak
    row(case.name, forward, f"{shares[0]:.0%}", both, f"{shares[1]:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("expected an NVIDIA GPU, found none")
    os.environ["HUB_KERNELS_STRICT"] = "1"
    torch.manual_seed(0)
    peak = copy_bytes_per_ms()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; a copy of 1 GiB moves {peak / 1e9:.2f} TB/s")
    row(f"{options.tokens} tokens in {options.dtype}", "forward", "of a copy", "with backward", "of a copy")
    for case in cases(options.tokens, getattr(torch, options.dtype)):
        measure(case, peak)


if __name__ == "__main__":
    main()
