"""Times the ops of `rowwise` on the CPU. Each cell is torch's milliseconds / ours = the gain.

    python benchmarks/rowwise_cpu.py
    python benchmarks/rowwise_cpu.py --shapes 16x768 --tokens 1 --dtypes float32

`--shapes` are those of layer norm, softmax and ReLU. The ops of a decoder take each number of `--tokens`, at the sizes
of a small and of a large model. Either option without values leaves its ops out.

To limit both sides to AVX2, set ATEN_CPU_CAPABILITY=avx2. The two take turns on the same random inputs.
"""

import argparse
import itertools
import os
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from decoder_cases import MODELS, decoder_cases
from torch import Tensor

from hub_kernels import ops

Op = Callable[..., Tensor]
# torch's op, ours, and how many of x, weight and bias they take
PAIRS: dict[str, tuple[Op, Op, int]] = {
    "layer_norm": (lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias), ops.layer_norm, 3),
    "softmax": (lambda x: x.softmax(-1), ops.softmax, 1),
    "relu": (torch.relu, ops.relu, 1),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    shapes = ["16384x64", "5323x197", "1366x768", "32x32768", "4096x4096"]
    parser.add_argument("--shapes", nargs="*", default=shapes, metavar="ROWSxWIDTH")
    parser.add_argument("--tokens", nargs="*", type=int, default=[1, 16, 512])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16", "float16"])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=0.2, help="for each cell")
    return parser.parse_args()


def milliseconds(op: Op, inputs: list[Tensor], grad_out: Tensor | None) -> float:
    start = time.perf_counter()
    out = op(*inputs)
    if grad_out is not None:
        torch.autograd.grad(out, inputs, grad_out)
    return (time.perf_counter() - start) * 1e3


def compare(sides: list[Op], inputs: list[Tensor], grad_out: Tensor | None, seconds: float) -> str:
    inputs = [tensor.detach().requires_grad_(grad_out is not None) for tensor in inputs]
    rounds, end = [], time.perf_counter() + seconds
    while len(rounds) < 6 or time.perf_counter() < end:
        rounds.append([milliseconds(side, inputs, grad_out) for side in sides])
    theirs, ours = map(statistics.median, zip(*rounds[1:], strict=True))
    return f"{theirs:6.3f} /{ours:7.3f} ={theirs / ours:5.2f}"


def time_row_ops(options: argparse.Namespace) -> None:
    print(f"{'':20}", *(f"{name + passes:22}" for name in PAIRS for passes in ("", ", both passes")), sep=" | ")
    for shape in options.shapes:
        rows, width = map(int, shape.split("x"))
        for dtype in options.dtypes:
            x, grad_out = torch.randn(2, rows, width).to(getattr(torch, dtype))
            inputs = [x, *torch.randn(2, width).to(x)]
            cells = [
                compare(sides, inputs[:count], grad, options.seconds)
                for *sides, count in PAIRS.values()
                for grad in (None, grad_out)
            ]
            print(f"{shape:11}{dtype:9}", *cells, sep=" | ", flush=True)


def time_decoder_ops(options: argparse.Namespace) -> None:
    headings = [f"{f'{count} tokens{passes}':22}" for count in options.tokens for passes in ("", ", both")]
    for model, dtype in itertools.product(MODELS, options.dtypes):
        print(f"\n{f'{model}, {dtype}':20}", *headings, sep=" | ")
        columns = [decoder_cases(MODELS[model], count, getattr(torch, dtype)) for count in options.tokens]
        for cases in zip(*columns, strict=True):
            cells = [
                compare([case.stock, case.ours], case.inputs, grads, options.seconds)
                for case in cases
                for grads in (None, case.ours(*case.inputs))  # any values will do as gradients
            ]
            print(f"{cases[0].name:20}", *cells, sep=" | ", flush=True)


def main() -> None:
    from moe_cpu import cpu_name  # it imports transformers, which the GPU benchmark can do without

    options = parse_arguments()
    os.environ["HUB_KERNELS_STRICT"] = "1"
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    print(
        f"{cpu_name()}, {torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}, {options.threads} threads"
    )
    if options.shapes:
        time_row_ops(options)
    if options.tokens:
        time_decoder_ops(options)


if __name__ == "__main__":
    main()
