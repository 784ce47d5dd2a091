"""Times one experts layer on the CPU: ours against transformers' `grouped_mm`.

    python benchmarks/moe_cpu.py
    python benchmarks/moe_cpu.py --dtype float32 --tokens 1 4 16 64 256 2048 --train-tokens

To limit both sides to AVX2, set ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2.
The two take turns, and each call gets another copy of the weights and a new routing, so the weights come from memory.
"""

import argparse
import copy
import itertools
import os
import platform
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers.integrations.moe import grouped_mm_experts_forward
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

from hub_kernels import ops

Forward = Callable[[nn.Module, Tensor, Tensor, Tensor], Tensor]
LEAST_ROUNDS = 5


def ours(layer: nn.Module, hidden: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
    return ops.moe_experts(hidden, layer.gate_up_proj, layer.down_proj, ids, scores)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    sizes = ("HIDDEN", "INNER", "EXPERTS", "TOP_K")
    parser.add_argument(
        "--shape", type=int, nargs=4, default=[1024, 512, 32, 8], metavar=sizes, help="default: Granite"
    )
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--tokens", type=int, nargs="*", default=[1, 4, 16, 64, 256, 2048])
    parser.add_argument("--train-tokens", type=int, nargs="*", default=[256], help="for forward plus backward")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--layers", type=int, default=8, help="copies of the weights; they should outgrow the caches")
    parser.add_argument("--seconds", type=float, default=2, help="to spend on each line, at least")
    parser.add_argument("--skew", type=float, default=0, help="how far the router prefers some experts; 1 is a lot")
    parser.add_argument("--transposed", action="store_true", help="store the weights as [experts, in, out]")
    return parser.parse_args()


def make_layers(options: argparse.Namespace) -> list[nn.Module]:
    hidden, inner, experts, _ = options.shape
    config = Qwen3MoeConfig(hidden_size=hidden, moe_intermediate_size=inner, num_experts=experts)
    layer = Qwen3MoeExperts(config).to(getattr(torch, options.dtype))
    for weight in layer.parameters():
        weight.data.uniform_(-0.05, 0.05)
        if options.transposed:
            weight.data = weight.data.mT.contiguous().mT
    return [layer, *(copy.deepcopy(layer) for _ in range(options.layers - 1))]


def make_inputs(options: argparse.Namespace, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    hidden, _, experts, top_k = options.shape
    dtype = getattr(torch, options.dtype)
    logits, ids = (torch.randn(tokens, experts) + options.skew * torch.randn(experts)).topk(top_k)
    return torch.randn(tokens, hidden, dtype=dtype).requires_grad_(), ids, logits.softmax(1).to(dtype).requires_grad_()


def timed(
    forward: Forward, layer: nn.Module, inputs: tuple[Tensor, Tensor, Tensor], train: bool
) -> tuple[float, Tensor]:
    """Milliseconds, and the output."""
    hidden, _, scores = inputs
    with torch.set_grad_enabled(train):
        start = time.perf_counter()
        out = forward(layer, *inputs)
        if train:
            torch.autograd.grad(out, [hidden, scores, *layer.parameters()], hidden.detach())
        return (time.perf_counter() - start) * 1e3, out.detach().float()


def compare(options: argparse.Namespace, layers: Iterator[nn.Module], tokens: int, train: bool) -> str:
    rounds = []
    deadline = time.perf_counter() + options.seconds
    while len(rounds) <= LEAST_ROUNDS or time.perf_counter() < deadline:
        inputs = make_inputs(options, tokens)
        stock_ms, expected = timed(grouped_mm_experts_forward, next(layers), inputs, train)
        our_ms, out = timed(ours, next(layers), inputs, train)
        rounds.append((stock_ms, our_ms))
    if not (out - expected).norm() < 0.02 * expected.norm():
        raise RuntimeError(f"the two outputs differ at {tokens} tokens")
    # The first round warms up. A median far above the minimum means that another process had a core.
    low, median = torch.tensor(rounds[1:]).quantile(torch.tensor([0.0, 0.5]), dim=0).tolist()
    cells = [f"{stock:9.2f} {our:9.2f} {stock / our:6.2f}x" for stock, our in (median, low)]
    return f"{tokens:6} {'both' if train else 'forward':8} {len(rounds) - 1:6} | {' | '.join(cells)}"


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())


def main() -> None:
    options = parse_arguments()
    os.environ["HUB_KERNELS_STRICT"] = "1"
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    layers = itertools.cycle(make_layers(options))
    capability = torch.backends.cpu.get_cpu_capability()
    print(f"{cpu_name()}, {capability}, {options.threads} threads, torch {torch.__version__}")
    print(f"hidden, inner, experts, top-k = {options.shape}, {options.dtype}; milliseconds")
    print(f"{'':22} | {'median':^27} | {'minimum':^27}")
    print(f"tokens {'pass':8} rounds" + f" | {'stock':>9} {'ours':>9} {'gain':>7}" * 2)
    for train, counts in ((False, options.tokens), (True, options.train_tokens)):
        for tokens in counts:
            print(compare(options, layers, tokens, train), flush=True)


if __name__ == "__main__":
    main()
