"""Times MRA attention on the CPU, the choice of blocks included, against dense `scaled_dot_product_attention`.

    python benchmarks/mra_cpu.py
    python benchmarks/mra_cpu.py --priors 3 1 --lengths 512 4096

To limit both sides to AVX2, set ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2.
The two take turns on the same random inputs, which are laid out as a model's projections are.
"""

import argparse
import functools
import os
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from moe_cpu import cpu_name
from torch import Tensor

from hub_kernels import ops


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", type=int, nargs="+", default=[4096])
    parser.add_argument("--shape", type=int, nargs=3, default=[1, 12, 64], metavar=("BATCH", "HEADS", "DIM"))
    parser.add_argument("--blocks-per-row", type=int, default=8)
    parser.add_argument("--priors", type=int, nargs=2, default=[0, 0], metavar=("FIRST_N", "DIAGONAL_N"))
    parser.add_argument("--mode", choices=["full", "sparse"], default="full")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=7, help="after one that warms up")
    return parser.parse_args()


def milliseconds(attention: Callable[..., Tensor], inputs: list[Tensor], grad_out: Tensor | None) -> float:
    start = time.perf_counter()
    with torch.set_grad_enabled(grad_out is not None):
        out = attention(*inputs)
    if grad_out is not None:
        torch.autograd.grad(out, inputs, grad_out)
    return (time.perf_counter() - start) * 1e3


def compare(options: argparse.Namespace, length: int, train: bool) -> str:
    batch, heads, dim = options.shape
    *inputs, grad_out = torch.randn(4, batch, length, heads, dim, dtype=getattr(torch, options.dtype)).transpose(2, 3)
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    ours = functools.partial(
        ops.mra_attention,
        num_blocks=(length + 31) // 32 * options.blocks_per_row,
        approx_mode=options.mode,
        first_n_blocks=options.priors[0],
        diagonal_n_blocks=options.priors[1],
    )
    rounds = [
        [milliseconds(side, inputs, grad_out if train else None) for side in (F.scaled_dot_product_attention, ours)]
        for _ in range(options.rounds + 1)
    ]
    summaries = (map(summary, zip(*rounds[1:], strict=True)) for summary in (statistics.median, min))
    cells = [f"{dense:9.2f} {our:9.2f} {dense / our:6.2f}x" for dense, our in summaries]
    return f"{length:6} {'both' if train else 'forward':8} | {' | '.join(cells)}"


def main() -> None:
    options = parse_arguments()
    os.environ["HUB_KERNELS_STRICT"] = "1"
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    print(f"{cpu_name()}, {torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}; milliseconds")
    print(", ".join(f"{name} {value}" for name, value in vars(options).items()))
    print(f"{'':15} | {'median':^27} | {'minimum':^27}")
    print(f"length {'pass':8}" + f" | {'SDPA':>9} {'ours':>9} {'gain':>7}" * 2)
    for length in options.lengths:
        for train in (False, True):
            print(compare(options, length, train), flush=True)


if __name__ == "__main__":
    main()
