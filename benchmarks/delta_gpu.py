"""Times `gated_delta_rule` and its step on an NVIDIA GPU, at Qwen3.5's heads in bfloat16.

    python benchmarks/delta_gpu.py
    python benchmarks/delta_gpu.py --kernels --decay 0

Times are in milliseconds, with a cold L2, in a CUDA graph and without one. "Both" is forward plus backward, and its
memory is the peak in MiB. The difference is that of the results from transformers' loop.
"""

import argparse
import os
import sys
from functools import partial
from typing import Any

import torch
from delta_cases import HEADS, PACKED_LENGTHS, difference, operands, stock_loop, training_step
from gpu_timing import Call, cold_ms, copy_bytes_per_ms, graph_ms, peak_mib, row

from hub_kernels import ops

# The sizes of the operands, and whether the sequences are packed by their bounds, or by clearing the state.
WORK: dict[str, tuple[dict[str, Any], str]] = {
    "1 x 8192": ({"batch": 1, "length": 8192}, ""),
    "4 x 2048": ({"batch": 4, "length": 2048}, ""),
    "8192 packed": ({"batch": 1, "length": 8192}, "bounds"),
    "8192 packed as in a model": ({"batch": 1, "length": 8192}, "decays"),
    "1 x 512": ({"batch": 1, "length": 512}, ""),
    "1 x 8192, KDA": ({"batch": 1, "length": 8192, "kda": True}, ""),
    "1 x 8192, float32": ({"batch": 1, "length": 8192, "dtype": torch.float32}, ""),
}


def show_kernels(call: Call) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    for event in profile.key_averages():
        if event.device_time_total:
            print(f"    {event.device_time_total / 1e3:.3f} ms  {event.count} x {event.key[:110]}")


def prompts(decay: float, with_kernels: bool) -> None:
    row("work", "difference", "forward", "without a graph", "both", "without a graph", "memory")
    for name, (sizes, packing) in WORK.items():
        leaves = operands("cuda", **{"dtype": torch.bfloat16, "decay": decay} | sizes)
        lengths = PACKED_LENGTHS if packing else [sizes["length"]]
        bounds = torch.tensor([0, *lengths], device="cuda").cumsum(0).int()
        forward = partial(
            ops.gated_delta_rule, *leaves, normalize_qk=True, cu_seqlens=bounds if packing == "bounds" else None
        )
        with torch.no_grad():
            pieces = zip(*(one.split(lengths, 1) for one in leaves), strict=True)
            expected = torch.cat([stock_loop(*piece) for piece in pieces], 1)
            if packing == "decays":
                leaves[3][:, bounds[1:-1]] = -torch.inf
            figures = [f"{difference(forward(), expected):.1e}", graph_ms(forward), cold_ms(forward)]
        both = training_step(forward, leaves)
        row(name, *figures, graph_ms(both), cold_ms(both), round(peak_mib(both)))
        if with_kernels:
            show_kernels(both)


@torch.no_grad()
def decoding() -> None:
    row("step's batch", "KDA", "in a graph", "share of a copy's bandwidth, for the state")
    bandwidth = copy_bytes_per_ms()
    for batch, kda in ((1, False), (16, False), (128, False), (128, True)):
        token = [one[:, 0] for one in operands("cuda", torch.bfloat16, batch, 1, kda=kda)]
        state = torch.randn(batch, HEADS, 128, 128, device="cuda")
        time = graph_ms(partial(ops.gated_delta_step, *token, state, normalize_qk=True))
        row(batch, kda, time, f"{2 * state.nbytes / time / bandwidth:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--decay", type=float, default=1, help="the largest -g of the head that forgets fastest")
    parser.add_argument("--kernels", action="store_true", help="list the launches of forward plus backward")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("expected an NVIDIA GPU, found none")
    os.environ["HUB_KERNELS_STRICT"] = "1"
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    prompts(arguments.decay, arguments.kernels)
    decoding()


if __name__ == "__main__":
    main()
