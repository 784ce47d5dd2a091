"""Times `mimo_scan` on the CPU in Mamba-2's case, against the plain PyTorch scan of the installed transformers.

    python benchmarks/ssm_cpu.py
    python benchmarks/ssm_cpu.py --lengths 2048 8192 --memory

The two take turns on the same random inputs. Both start from dt and A, and end with the skip added.
"""

import argparse
import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers
from moe_cpu import cpu_name
from torch import Tensor
from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan

from hub_kernels import ops


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", type=int, nargs="+", default=[2048])
    parser.add_argument("--shape", type=int, nargs=4, default=[1, 24, 64, 128], metavar=("B", "H", "P", "N"))
    parser.add_argument("--chunk", type=int, default=256, help="of the stock scan; 256 is Mamba2Config's default")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5, help="after one that warms up")
    parser.add_argument("--memory", action="store_true", help="also each side's peak, in a process of its own (Linux)")
    return parser.parse_args()


def stock(x: Tensor, b: Tensor, c: Tensor, dt: Tensor, a: Tensor, skip: Tensor, chunk: int) -> Tensor:
    return mamba2_chunk_scan(x, dt, a, b, c, chunk_size=chunk, D=skip)


def ours(x: Tensor, b: Tensor, c: Tensor, dt: Tensor, a: Tensor, skip: Tensor, chunk: int) -> Tensor:
    return ops.mimo_scan(x, b[:, :, None], c[:, :, None], dt, a * dt, skip=skip)


def make_call(options: argparse.Namespace, length: int, train: bool) -> Callable[[Callable[..., Tensor]], Tensor]:
    """A function that runs either side on the same inputs. Steps and decay rates are in a new model's ranges."""
    batch, heads, width, states = options.shape
    x, grad_y = torch.randn(2, batch, length, heads, width)
    b, c = torch.randn(2, batch, length, 1, states)
    dt = 10 ** torch.empty(batch, length, heads).uniform_(-3, -1)
    inputs = [x, b, c, dt, -torch.linspace(1, 16, heads), torch.ones(heads)]
    inputs = [tensor.detach().requires_grad_(train) for tensor in inputs]

    def call(side: Callable[..., Tensor]) -> Tensor:
        y = side(*inputs, options.chunk)
        if train:
            torch.autograd.grad(y, inputs, grad_y)
        return y.detach()

    return call


def peak_mib(options: argparse.Namespace, length: int, train: bool, side: Callable[..., Tensor]) -> float:
    """Resident memory above that of the inputs and the loaded libraries."""

    def high_water_mark() -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024

    torch.set_num_threads(options.threads)
    make_call(options, 8, train)(side)
    call = make_call(options, length, train)
    Path("/proc/self/clear_refs").write_text("5")  # lowers the mark to what is resident now
    before = high_water_mark()
    call(side)
    return high_water_mark() - before


def compare(options: argparse.Namespace, length: int, train: bool) -> str:
    call = make_call(options, length, train)
    torch.testing.assert_close(call(ours), call(stock), rtol=1e-3, atol=1e-3)
    times: dict[Callable[..., Tensor], list[float]] = {stock: [], ours: []}
    for side in [stock, ours] * options.rounds:
        start = time.perf_counter()
        call(side)
        times[side].append((time.perf_counter() - start) * 1e3)
    line = f"{length:6} {'both' if train else 'forward':8}"
    for summary in (statistics.median, min):
        slow, fast = summary(times[stock]), summary(times[ours])
        line += f" | {slow:9.1f} {fast:9.1f} {slow / fast:6.1f}x"
    if options.memory:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            peaks = [pool.submit(peak_mib, options, length, train, side).result() for side in times]
        line += f" | peak MiB: stock {peaks[0]:.0f}, ours {peaks[1]:.0f}"
    return line


def main() -> None:
    options = parse_arguments()
    os.environ["HUB_KERNELS_STRICT"] = "1"
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{cpu_name()}, {torch.backends.cpu.get_cpu_capability()}, {versions}; milliseconds in float32")
    print(options)
    print(
        f"{'':15} | {'median':^27} | {'minimum':^27}\nlength {'pass':8}"
        + f" | {'stock':>9} {'ours':>9} {'gain':>7}" * 2
    )
    for length in options.lengths:
        for train in (False, True):
            print(compare(options, length, train), flush=True)


if __name__ == "__main__":
    main()
