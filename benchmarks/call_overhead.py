"""Times what Python adds to a small call of `moe_experts`, in microseconds on the host's clock.

    python benchmarks/call_overhead.py
    python benchmarks/call_overhead.py --device cpu

The layer is so small that the host is the limit. The raw op is the native one in `torch.ops`, which checks little.
"""

import argparse
import os
import time

import torch
from gpu_timing import Call, in_turns, row

import hub_kernels
from hub_kernels import ops

CALLS = 300
NOTHING_ADDED = *[None] * 6, 1.0, 1.0  # no biases and no low-rank terms
SILU_ON_HALVES = 1, 1, 1.0, 0.0, 0.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    device = parser.parse_args().device
    os.environ["HUB_KERNELS_STRICT"] = "1"
    raw = hub_kernels.get_kernel("moe", device=device)._ops.ops.experts.default

    hidden, up, down, weights = (
        torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in ((1, 16), (2, 32, 16), (2, 16, 16), (1, 1))
    )
    plain = hidden, up, down, torch.zeros(1, 1, dtype=torch.int64, device=device), weights
    leaves = [one.detach().requires_grad_(one.is_floating_point()) for one in plain]
    learned = [one for one in leaves if one.requires_grad]

    def microseconds(call: Call) -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        return 1e6 * (time.perf_counter() - start) / CALLS

    calls: dict[str, Call] = {
        "the raw op": lambda: raw(*plain, *NOTHING_ADDED, *SILU_ON_HALVES),
        "without gradients": lambda: ops.moe_experts(*plain),
        "with gradients": lambda: ops.moe_experts(*leaves),
        "with the backward pass": lambda: torch.autograd.grad(ops.moe_experts(*leaves), learned, hidden),
    }
    print(f"{torch.cuda.get_device_name() if device == 'cuda' else device}, torch {torch.__version__}")
    row("call", "microseconds")
    for name, cost in in_turns(calls, 9, microseconds).items():
        row(name, f"{cost:.1f}")


if __name__ == "__main__":
    main()
