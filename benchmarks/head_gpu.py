"""Times a language model's head with its loss on an NVIDIA GPU, in bf16 and in milliseconds with a cold L2.

    python benchmarks/head_gpu.py
    python benchmarks/head_gpu.py --shapes 4096x4096x128256 --ignored 0.5

Torch's side is transformers' way: the logits, their copy in fp32, and `cross_entropy`. Each time includes the backward
pass. Memory is the peak above the inputs, with the gradients.
"""

import argparse
import functools
import os
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from gpu_timing import in_turns, peak_mib, row
from torch import Tensor

from hub_kernels import ops

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
SIDES: dict[str, Loss] = {
    "torch": lambda x, weight, labels: F.cross_entropy(F.linear(x, weight).float(), labels),
    "cross_entropy": lambda x, weight, labels: ops.cross_entropy(F.linear(x, weight), labels),
    "linear_cross_entropy": ops.linear_cross_entropy,
}


def step(loss: Loss, x: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(loss(x, weight, labels), [one for one in (x, weight) if one.requires_grad])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    shapes = ["4096x2048x151936", "16384x2048x248320"]
    parser.add_argument("--shapes", nargs="+", default=shapes, metavar="TOKENSxWIDTHxWORDS")
    parser.add_argument("--ignored", type=float, default=0, help="the share of tokens that have no loss")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("expected an NVIDIA GPU, found none")
    os.environ["HUB_KERNELS_STRICT"] = "1"
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    row("shape", "head", "side", "ms", "MiB")
    for shape in options.shapes:
        tokens, width, words = map(int, shape.split("x"))
        x = torch.randn(tokens, width, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        weight = 0.02 * torch.randn(words, width, device="cuda", dtype=torch.bfloat16)
        labels = torch.randint(words, (tokens,), device="cuda")
        labels[torch.rand(tokens, device="cuda") < options.ignored] = -100
        for head in ("trained", "frozen"):
            weight.requires_grad_(head == "trained")
            calls = {name: functools.partial(step, loss, x, weight, labels) for name, loss in SIDES.items()}
            for name, time in in_turns(calls).items():
                row(shape, head, name, time, f"{peak_mib(calls[name]):.0f}")


if __name__ == "__main__":
    main()
