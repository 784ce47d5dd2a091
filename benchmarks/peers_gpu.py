"""Times our experts beside SonicMoE, and our scans beside the Mamba authors', in turns and on the same inputs.

    python benchmarks/peers_gpu.py [CASE ...]

A peer that is not installed is left out. Each compiles and tunes for minutes, so name only the cases you need.
"""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial

import moe_gpu
import peers
import ssm_gpu
import torch
from gpu_timing import Call, in_turns, peak_mib, row
from peers import Side
from torch import Tensor

from hub_kernels import ops
from hub_kernels.bench.model.costs import device_profile

Pairs = Iterator[tuple[str, Side, Side]]  # a shape, our side and the peer's
SCAN_SIZES = [(8, 2048), (1, 16384)]
MOST_DIFFERENCE = 0.04  # of the output's norm
PROFILED_CALLS = 10


def experts(model: str, full_search: bool) -> Pairs:
    if not full_search:
        peers.narrow_sonic_search()
    with torch.no_grad():
        layer = moe_gpu.make_layer(moe_gpu.SHAPES[model], moe_gpu.TOKENS)
    weights = layer.experts.gate_up_proj, layer.experts.down_proj
    ours = Side(layer.forward("ours"), [layer.hidden.requires_grad_(), layer.scores.requires_grad_(), *weights])
    yield f"{moe_gpu.TOKENS} tokens", ours, peers.sonic_moe(layer.hidden, *weights, layer.ids, layer.scores)


def scans(kind: str, peer: Callable[[dict[str, Tensor]], Side]) -> Pairs:
    for batch, length in SCAN_SIZES:
        inputs = ssm_gpu.make_inputs(kind, batch, length)
        if peer is peers.mamba2:
            inputs["log_decay"] = -inputs["dt"] * torch.rand_like(inputs["skip"])
        forward = partial(ops.mimo_scan, **inputs, pairing="adjacent" if peer is peers.mamba3_siso else "split")
        yield f"{batch} x {length}", Side(forward, [one.requires_grad_() for one in inputs.values()]), peer(inputs)


def kernels_ms(call: Call) -> float:
    """The time of the GPU's kernels alone. A peer's launches can take longer than they do."""

    def repeated() -> None:
        for _ in range(PROFILED_CALLS):
            call()

    return device_profile(repeated, torch.device("cuda"), 0).ms / PROFILED_CALLS


def compare(label: str, ours: Side, theirs: Side) -> bool:
    """Prints a row for each side, and says whether their outputs agree."""
    sides = {"ours": ours, "peer": theirs}
    forwards = {name: torch.no_grad()(side.forward) for name, side in sides.items()}
    got, expected = (forward() for forward in forwards.values())
    difference = float((got.float() - expected.float()).norm() / expected.float().norm())
    grad_out = torch.randn_like(got)
    steps = {
        name: lambda side=side: torch.autograd.grad(side.forward(), side.leaves, grad_out)
        for name, side in sides.items()
    }
    times = in_turns(forwards), in_turns(steps)
    for name in sides:
        alone = kernels_ms(forwards[name]), kernels_ms(steps[name])
        row(label, name, *(one[name] for one in times), *alone, round(peak_mib(steps[name])), f"{difference:.1e}")
    return difference <= MOST_DIFFERENCE


def run(cases: dict[str, Pairs]) -> bool:
    """Whether every installed peer ran and agreed."""
    row("case", "side", "forward", "with backward", "kernels alone", "with backward", "peak MiB", "outputs differ by")
    is_sound = True
    for name, pairs in cases.items():
        try:
            for shape, ours, theirs in pairs:
                if not compare(f"{name}, {shape}", ours, theirs):
                    is_sound = False
                    print(f"{name} failed: expected the outputs to differ by at most {MOST_DIFFERENCE}", flush=True)
        except Exception as error:  # A peer may raise anything, and the other cases still run.
            is_absent = isinstance(error, ModuleNotFoundError)
            is_sound &= is_absent
            print(f"{name} {'is left out' if is_absent else 'failed'}: {type(error).__name__}: {error}", flush=True)
    return is_sound


def all_cases(full_search: bool = False) -> dict[str, Pairs]:
    return {model.lower(): experts(model, full_search) for model in moe_gpu.SHAPES} | {
        "mamba2": scans("Mamba-2", peers.mamba2),
        "siso": scans("Mamba-3 SISO", peers.mamba3_siso),
        "mimo": scans("Mamba-3 MIMO", peers.mamba3_mimo),
    }


def main() -> None:
    names = list(all_cases())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(names)}; by default all")
    parser.add_argument("--full-search", action="store_true", help="let SonicMoE tune among all its tiles")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(names):
        parser.error(f"expected some of {', '.join(names)}, got {', '.join(unknown)}")
    if not torch.cuda.is_available():
        parser.error("expected an NVIDIA GPU, found none")
    os.environ["HUB_KERNELS_STRICT"] = "1"
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; times in milliseconds")
    torch.manual_seed(0)
    cases = all_cases(options.full_search)
    sys.exit(not run({name: cases[name] for name in options.cases or names}))


if __name__ == "__main__":
    main()
