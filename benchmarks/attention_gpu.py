"""Times `sink_attention` on an NVIDIA GPU beside transformers' eager attention, at gpt-oss's shape in bfloat16.

    python benchmarks/attention_gpu.py
    python benchmarks/attention_gpu.py --lengths 512 8192

Times are in milliseconds, with a cold L2. "Both" is forward plus backward, and its memory is the peak in MiB.
Stock's mask is made beforehand, and costs it no time.
"""

import argparse
import os
import sys
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from gpu_timing import Call, cold_ms, peak_mib, row
from torch import Tensor
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

from hub_kernels import ops

HEADS, KEY_HEADS, HEAD_SIZE, WINDOW, SEQUENCES = 64, 8, 64, 128, 8


def patterns(length: int) -> dict[str, tuple[dict[str, Any], Tensor]]:
    """Our options, and the keys that each query then sees."""
    places = torch.arange(length, device="cuda")
    distance, tokens, each = places[:, None] - places, places >= length // 8, length // SEQUENCES
    causal, bounds = distance >= 0, torch.arange(0, length + each, each, device="cuda").clamp(max=length)
    return {
        "full": ({}, causal),
        f"window of {WINDOW}": ({"window": WINDOW}, causal & (distance < WINDOW)),
        "full, padded": ({"key_mask": tokens[None]}, causal & tokens),
        "full, packed": ({"cu_seqlens": bounds, "max_seqlen": each}, causal & (distance <= places[:, None] % each)),
    }


def stock(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, mask: Tensor) -> Tensor:
    layer = SimpleNamespace(num_key_value_groups=HEADS // KEY_HEADS, sinks=sinks, training=False)
    return eager_attention_forward(layer, q, k, v, mask, HEAD_SIZE**-0.5)[0].transpose(1, 2)


def training_step(forward: Any, leaves: list[Tensor], grad_out: Tensor) -> Call:
    return lambda: torch.autograd.grad(forward(), leaves, grad_out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", nargs="+", type=int, default=[256, 4096])
    lengths = parser.parse_args().lengths
    if not torch.cuda.is_available():
        sys.exit("expected an NVIDIA GPU, found none")
    os.environ["HUB_KERNELS_STRICT"] = "1"
    torch.manual_seed(0)
    random = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    row("length", "keys", "difference", "forward: stock", "ours", "both: stock", "ours", "memory: stock", "ours")
    for length in lengths:
        leaves = [random(1, heads, length, HEAD_SIZE) for heads in (HEADS, KEY_HEADS, KEY_HEADS)] + [random(HEADS)]
        leaves, grad_out = [leaf.requires_grad_() for leaf in leaves], random(1, length, HEADS, HEAD_SIZE)
        for name, (options, seen) in patterns(length).items():
            mask = torch.where(seen, grad_out.new_zeros(()), torch.finfo(torch.bfloat16).min)
            sides = partial(stock, *leaves, mask), partial(ops.sink_attention, *leaves, **options)
            with torch.no_grad():
                theirs, ours = (side().float() for side in sides)
                forward = [cold_ms(side) for side in sides]
            steps = [training_step(side, leaves, grad_out.transpose(1, 2)) for side in sides]
            difference = float((ours - theirs).norm() / theirs.norm())
            row(length, name, difference, *forward, *map(cold_ms, steps), *(round(peak_mib(step)) for step in steps))


if __name__ == "__main__":
    main()
