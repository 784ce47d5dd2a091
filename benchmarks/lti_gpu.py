"""Times the time-invariant scans on an NVIDIA GPU, in milliseconds. "In a graph" leaves out the host's time.

python benchmarks/lti_gpu.py
"""

import os
import sys
from collections.abc import Callable

import torch
from gpu_timing import cold_ms, copy_bytes_per_ms, graph_ms, peak_mib, row
from torch import Tensor

import hub_kernels
from hub_kernels import ops

# steps, heads, batch, states, channels
LTI_CASES = [
    ((1024, 32, 16, 64, 8), torch.bfloat16),
    ((1024, 32, 16, 64, 8), torch.float32),
    ((16384, 32, 1, 64, 8), torch.bfloat16),
    ((16384, 32, 16, 64, 8), torch.bfloat16),
    ((1024, 8, 16, 256, 64), torch.bfloat16),
]
# batch, steps, states
DIAGONAL_CASES = [
    ((32, 4096, 256), torch.complex64),
    ((8, 16384, 256), torch.complex64),
    ((1, 262144, 64), torch.complex64),
    ((32, 4096, 512), torch.float32),
]


def measure(scan: Callable[..., object], inputs: list[Tensor], grad_out: Tensor) -> tuple[float, float, float, int]:
    """Forward, the same in a graph, forward with backward, and the peak memory of that."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]

    def forward() -> object:
        return scan(*inputs)

    def step() -> object:
        out = scan(*leaves)
        assert isinstance(out, Tensor)
        return torch.autograd.grad(out, leaves, grad_out)

    return cold_ms(forward), graph_ms(forward), cold_ms(step), round(peak_mib(step))


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("expected an NVIDIA GPU, found none")
    os.environ["HUB_KERNELS_STRICT"] = "1"
    hub_kernels.get_kernel("ssm", device="cuda")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {hub_kernels.loaded()[0].variant}")
    torch.manual_seed(0)
    timings = ("forward", "in a graph", "with backward", "peak MiB")

    row("lti_scan: steps", "heads", "batch", "states", "channels", "dtype", *timings)
    for (steps, heads, batch, states, channels), dtype in LTI_CASES:
        u, grad_y = torch.randn(2, steps, heads, batch, channels, device="cuda", dtype=dtype)
        b, c, d = (
            torch.randn(heads, rows, channels, device="cuda", dtype=dtype) for rows in (states, states, channels)
        )
        a = torch.rand(heads, states, device="cuda")
        row(steps, heads, batch, states, channels, dtype, *measure(ops.lti_scan, [u, a, b, c, d], grad_y))

    copy_speed = copy_bytes_per_ms()
    row("diagonal_scan: batch", "steps", "states", "dtype", *timings, "forward, of a copy's speed")
    for shape, dtype in DIAGONAL_CASES:
        drive, grad = torch.randn(2, *shape, device="cuda", dtype=dtype)
        a = 0.99 * torch.randn(shape[2], device="cuda", dtype=dtype).sgn()
        results = measure(ops.diagonal_scan, [a, drive], grad)
        row(*shape, dtype, *results, f"{2 * drive.nbytes / results[0] / copy_speed:.0%}")


if __name__ == "__main__":
    main()
