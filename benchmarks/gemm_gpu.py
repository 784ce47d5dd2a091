"""Times the label GEMM, its loss and the fused step against torch on an NVIDIA GPU, in milliseconds.

python benchmarks/gemm_gpu.py [--chunks 8192 16384 ...]

The batch is 256 and the width 768, in bfloat16. It needs 20 GiB of GPU memory.
"""

import argparse
import os
import sys
from functools import partial

import torch
from gpu_timing import Call, cold_ms, graph_ms, in_turns, peak_mib, row
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

import hub_kernels
from hub_kernels import ops
from hub_kernels.models.xmc import XmcHead

ROWS, WIDTH, POSITIVES = 256, 768, 32
ALIGNED, ODD, MOST = 670_096, 670_091, 2_812_288
RATE = 1e-4  # small enough that timing many steps leaves the weights' size as it is


def operands(labels: int) -> tuple[Tensor, Tensor, Tensor]:
    x = torch.randn(ROWS, WIDTH, device="cuda", dtype=torch.bfloat16)
    weight = x.new_empty(labels, WIDTH).normal_(0, 0.02)
    return x, weight, torch.randint(labels, (ROWS, POSITIVES), device="cuda")


def loss_calls(x: Tensor, weight: Tensor, positives: Tensor, chunk_size: int | None = None) -> dict[str, Call]:
    """Forward plus backward. Torch's dense targets are made beforehand, and cost it neither time nor memory."""
    leaves = [tensor.detach().requires_grad_() for tensor in (x, weight)]
    targets = x.new_zeros(ROWS, len(weight)).scatter_(1, positives, 1)

    def ours() -> object:
        return torch.autograd.grad(ops.linear_bce(leaves[0], leaves[1], positives, chunk_size=chunk_size), leaves)

    def dense() -> object:
        loss = binary_cross_entropy_with_logits(leaves[0] @ leaves[1].T, targets, reduction="sum")
        return torch.autograd.grad(loss, leaves)

    return {"ours": ours, "torch": dense}


def compare(name: str, labels: int, calls: dict[str, Call], results_mib: float) -> dict[str, float]:
    times = in_turns(calls)
    peaks = [peak_mib(call) - results_mib for call in calls.values()]
    speedup = times["torch"] / times["ours"]
    row(name, labels, times["ours"], graph_ms(calls["ours"]), times["torch"], speedup, *map(round, peaks))
    return {"ms": times["ours"], "speedup": speedup, "MiB": peaks[0]}


def against_torch(labels: int) -> tuple[dict[str, float], dict[str, float]]:
    x, weight, positives = operands(labels)
    scores: dict[str, Call] = {"ours": partial(ops.gemm, x, weight.T, sigmoid=True)}
    scores["torch"] = lambda: (x @ weight.T).sigmoid()
    return (
        compare("sigmoid GEMM", labels, scores, 2 * ROWS * labels / 2**20),
        compare(
            "linear_bce, both passes", labels, loss_calls(x, weight, positives), (x.nbytes + weight.nbytes) / 2**20
        ),
    )


def parts() -> None:
    """The three products of a training step, each over all labels at once."""
    x, weight, positives = operands(ALIGNED)
    grads = torch.rand(ALIGNED, ROWS, device="cuda", dtype=torch.bfloat16)
    row("part", "labels", "ours", "torch's product")
    for name, ours, plain in (
        ("loss alone", partial(ops.linear_bce, x, weight, positives), lambda: weight @ x.T),
        ("input gradient", partial(ops.gemm, grads.T, weight, out_dtype=torch.float32), lambda: grads.T @ weight),
        ("weight gradient", partial(ops.gemm, grads, x, alpha=0.5), lambda: grads @ x),
    ):
        row(name, ALIGNED, cold_ms(ours), cold_ms(plain))


def steps() -> dict[str, float]:
    x, weight, positives = operands(MOST)
    head = XmcHead(WIDTH, MOST, device="cuda", dtype=torch.bfloat16)
    head.load_state_dict({"weight": weight}, strict=False)
    step = partial(ops.linear_bce_step, x, weight, positives, lr=RATE, weight_decay=1e-4)
    calls: dict[str, Call] = {
        "linear_bce_step": step,
        "the same, rounding to nearest": partial(step, stochastic_rounding=False),
        "XmcHead.train_step, with a bias": lambda: head.train_step(x.detach().requires_grad_(), positives, lr=RATE),
        "XmcHead.predict, top 5": partial(head.predict, x),
    }
    row("call", "labels", "ms", "MiB beyond the weights")
    results = [{"ms": cold_ms(call), "MiB": peak_mib(call)} for call in calls.values()]
    for name, result in zip(calls, results, strict=True):
        row(name, MOST, result["ms"], round(result["MiB"]))
    return results[0]


def sweep(chunk_sizes: list[int]) -> None:
    small, large = operands(ALIGNED), operands(MOST)
    row("chunk_size", f"linear_bce at {ALIGNED}", f"step at {MOST}")
    for size in chunk_sizes:
        step = partial(ops.linear_bce_step, *large, lr=RATE, chunk_size=size)
        row(size, cold_ms(loss_calls(*small, size)["ours"]), cold_ms(step))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chunks", type=int, nargs="+", help="also time these values of chunk_size")
    chunk_sizes = parser.parse_args().chunks
    if not torch.cuda.is_available():
        sys.exit("expected an NVIDIA GPU, found none")
    os.environ["HUB_KERNELS_STRICT"] = "1"
    hub_kernels.get_kernel("gemm", device="cuda")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {hub_kernels.loaded()[0].variant}")
    torch.manual_seed(0)

    row("call", "labels", "ours", "in a graph", "torch", "speed-up", "our MiB beyond the results", "torch's")
    (scores, loss), (odd_scores, odd_loss) = against_torch(ALIGNED), against_torch(ODD)
    step = steps()
    row("target", "measured", "wanted", "")
    for name, value, bound, is_floor in (
        ("sigmoid GEMM, speed-up", scores["speedup"], 1.3, True),
        ("linear_bce, speed-up", loss["speedup"], 2.0, True),
        ("linear_bce, MiB beyond the gradients", loss["MiB"], 128, False),
        ("sigmoid GEMM, odd over aligned", odd_scores["ms"] / scores["ms"], 1.2, False),
        ("linear_bce, odd over aligned", odd_loss["ms"] / loss["ms"], 1.2, False),
        ("step, ms", step["ms"], 8, False),
        ("step, MiB beyond the weights", step["MiB"], 256, False),
    ):
        met = value >= bound if is_floor else value <= bound
        row(name, value, f"at {'least' if is_floor else 'most'} {bound}", "met" if met else "missed")
    parts()
    if chunk_sizes:
        sweep(chunk_sizes)


if __name__ == "__main__":
    main()
