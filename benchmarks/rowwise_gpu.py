"""Times layer norm, softmax and ReLU on an NVIDIA GPU beside torch and a copy, in milliseconds with a cold L2.

    python benchmarks/rowwise_gpu.py
    python benchmarks/rowwise_gpu.py --shapes 4096x50257 32768x197 --dtype float32

"Of the peak" compares one read and one write with the bandwidth of a 1 GiB copy, and "of a copy" compares with a copy
of the same tensor. "Both" is forward plus backward, and "in a graph" leaves out the host's time.
"""

import argparse
import functools
import os
import sys
from collections.abc import Callable

import torch
from gpu_timing import cold_ms, copy_bytes_per_ms, graph_ms, row
from rowwise_cpu import PAIRS
from torch import Tensor

import hub_kernels


def training_step(op: Callable[..., Tensor], inputs: list[Tensor], grad_out: Tensor) -> Callable[[], object]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    return lambda: torch.autograd.grad(op(*leaves), leaves, grad_out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", default=["32768x768", "32768x4096", "4096x32768"], metavar="ROWSxWIDTH")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("expected an NVIDIA GPU, found none")
    os.environ["HUB_KERNELS_STRICT"] = "1"
    hub_kernels.get_kernel("rowwise", device="cuda")
    torch.manual_seed(0)
    peak = copy_bytes_per_ms()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {hub_kernels.loaded()[0].variant}")
    print(f"{options.dtype}; a copy of 1 GiB moves {peak / 1e9:.2f} TB/s")

    forward_columns = ("copy", "torch", "ours", "of the peak", "of a copy")
    row("shape", "op", *forward_columns, "both: torch", "ours", "gain", "ours in a graph")
    for shape in options.shapes:
        rows, width = map(int, shape.split("x"))
        x, grad_out, weight, bias = (
            torch.randn(size, device="cuda", dtype=getattr(torch, options.dtype))
            for size in ((rows, width), (rows, width), width, width)
        )
        copy = cold_ms(x.clone)
        for name, (*sides, count) in PAIRS.items():
            inputs = [x, weight, bias][:count]
            theirs, ours = (cold_ms(functools.partial(side, *inputs)) for side in sides)
            shares = f"{2 * x.nbytes / ours / peak:.1%}", f"{copy / ours:.1%}"
            both = [cold_ms(training_step(side, inputs, grad_out)) for side in sides]
            in_graph = graph_ms(training_step(sides[1], inputs, grad_out))
            row(shape, name, copy, theirs, ours, *shares, *both, f"{both[0] / both[1]:.2f}x", in_graph)


if __name__ == "__main__":
    main()
