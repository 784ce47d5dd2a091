"""Times `gated_delta_rule` on the CPU beside transformers' loop, at Qwen3.5's heads.

    python benchmarks/delta_cpu.py
    python benchmarks/delta_cpu.py --kda --length 256

Times are in milliseconds: medians of the rounds, in which the sides take turns. "Both" is forward plus backward.
"""

import argparse
import os
import statistics
from functools import partial

import torch
from delta_cases import HEAD_SIZE, HEADS, difference, operands, stock_loop, training_step
from mamba2_cpu import seconds
from moe_cpu import cpu_name

from hub_kernels import ops


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument(
        "--kda", action="store_true", help="a decay for each channel, for which stock needs much memory"
    )
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ["HUB_KERNELS_STRICT"] = "1"
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    print(f"{cpu_name()}, {torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}\n{options}")

    leaves = operands("cpu", getattr(torch, options.dtype), options.batch, options.length, kda=options.kda)
    sides = [partial(stock_loop, *leaves), partial(ops.gated_delta_rule, *leaves, normalize_qk=True)]
    work = {"forward": map(torch.no_grad(), sides), "both": (training_step(side, leaves) for side in sides)}
    print(f"{'':8} {'stock':>9} {'ours':>9} {'gain':>7}")
    for name, (stock, ours) in work.items():
        rounds = [(seconds(stock), seconds(ours)) for _ in range(options.rounds)]
        slow, fast = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name:8} {1e3 * slow:9.1f} {1e3 * fast:9.1f} {slow / fast:6.1f}x")

    with torch.no_grad():
        print(f"The results differ by {difference(sides[1](), sides[0]()):.1e}.")
        state = torch.zeros(options.batch, HEADS, HEAD_SIZE, HEAD_SIZE)
        step = partial(ops.gated_delta_step, *(one[:, 0] for one in leaves), state, normalize_qk=True)
        print(f"A step for decoding takes {1e3 * statistics.median(seconds(step) for _ in range(100)):.3f} ms.")


if __name__ == "__main__":
    main()
