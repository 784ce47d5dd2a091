"""Times `sink_attention` on an NVIDIA GPU beside transformers' eager attention, at gpt-oss's shape in bfloat16.

    python benchmarks/attention_gpu.py
    python benchmarks/attention_gpu.py --lengths 512 8192

Times are in milliseconds, with a cold L2. "Both" is forward plus backward, and its memory is the peak in MiB.
Stock's mask is made beforehand, and costs it no time. More tables time small calls, `decode_attention`, and
the backends that torch has for a layer without a window.
"""

import argparse
import math
import os
import sys
from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from gpu_timing import Call, cold_ms, copy_bytes_per_ms, graph_ms, peak_mib, row, wall_ms
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

from hub_kernels import ops

HEADS, KEY_HEADS, HEAD_SIZE, WINDOW, SEQUENCES = 64, 8, 64, 128, 8
SMALL_CALLS = (
    (1, 1, 128),
    (1, 1, 4096),
    (8, 1, 128),
    (8, 1, 1024),
    (8, 1, 4096),
    (1, 16, 16),
    (4, 128, 128),
    (4, 384, 384),
)

random = partial(torch.randn, device="cuda", dtype=torch.bfloat16)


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


def operands(batch: int, queries: int, keys: int) -> list[Tensor]:
    """Laid out as in a model: the queries by tokens, and what comes from a cache by heads."""
    q = random(batch, queries, HEADS, HEAD_SIZE).transpose(1, 2)
    return [q, *(random(batch, KEY_HEADS, keys, HEAD_SIZE) for _ in range(2)), random(HEADS)]


def additive(seen: Tensor) -> Tensor:
    return torch.where(seen, random(()).zero_(), torch.finfo(torch.bfloat16).min)


def difference(ours: Tensor, theirs: Tensor) -> float:
    return float((ours.float() - theirs).norm() / theirs.float().norm())


def prompts(lengths: list[int]) -> None:
    row("length", "keys", "difference", "forward: stock", "ours", "both: stock", "ours", "memory: stock", "ours")
    for length in lengths:
        leaves = [leaf.requires_grad_() for leaf in operands(1, length, length)]
        grad_out = torch.randn_like(leaves[0])
        for name, (options, seen) in patterns(length).items():
            sides = partial(stock, *leaves, additive(seen)), partial(ops.sink_attention, *leaves, **options)
            with torch.no_grad():
                forward = [difference(sides[1](), sides[0]()), *map(cold_ms, sides)]
            steps = [training_step(side, leaves, grad_out) for side in sides]
            row(length, name, *forward, *map(cold_ms, steps), *(round(peak_mib(step)) for step in steps))


def small_calls() -> None:
    """They decide below which size the adapter keeps stock code for padded batches."""
    row("batch", "queries", "keys", "log2 of the values written", "on the clock: stock", "ours", "ours, padded")
    for batch, queries, keys in SMALL_CALLS:
        given, tokens = operands(batch, queries, keys), torch.arange(keys, device="cuda").repeat(batch, 1) > 2
        sides = [partial(stock, *given, additive(tokens[:, None, None]))]
        sides += [partial(ops.sink_attention, *given, key_mask=mask) for mask in (None, tokens)]
        written = math.log2(batch * HEADS * keys * (queries + HEAD_SIZE))
        row(batch, queries, keys, written, *(wall_ms(side, 50) for side in sides))


def decoding() -> None:
    """In a CUDA graph, with Qwen3-30B's heads and a cache that has room for 32,768 tokens or all that it holds."""
    row("batch", "tokens", "torch's SDPA", "decode_attention", "share of a copy's bandwidth")
    for batch, tokens in ((1, 256), (1, 8192), (1, 32768), (16, 8192), (64, 2048)):
        q, position = random(batch, 32, 128), torch.tensor(tokens - 1, device="cuda")
        keys, values = random(2, batch, 4, 32768 if batch == 1 else tokens, 128)
        held = keys[:, :, :tokens], values[:, :, :tokens]
        theirs = graph_ms(partial(F.scaled_dot_product_attention, q[:, :, None], *held, enable_gqa=True))
        ours = graph_ms(partial(ops.decode_attention, q, None, None, keys, values, position))
        row(batch, tokens, theirs, ours, f"{2 * held[0].nbytes / ours / copy_bytes_per_ms():.0%}")


def backends(lengths: list[int]) -> None:
    """Causal attention with no sinks or window. cuDNN makes a plan for each new length, which the last column times."""
    row("length", "torch's backend", "forward", "both", "forward at a new length")
    attend = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    for length, backend in product(lengths, (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION)):
        leaves = [leaf.requires_grad_() for leaf in operands(1, length, length)[:3]]
        forward, new = partial(attend, *leaves), partial(attend, *operands(1, length + 8, length + 8)[:3])
        step = training_step(forward, leaves, torch.randn_like(leaves[0]))
        with sdpa_kernel(backend):
            try:
                row(length, backend.name, cold_ms(forward), cold_ms(step), wall_ms(new, 1))
            except RuntimeError as error:
                row(length, backend.name, str(error).splitlines()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", nargs="+", type=int, default=[256, 4096])
    lengths = parser.parse_args().lengths
    if not torch.cuda.is_available():
        sys.exit("expected an NVIDIA GPU, found none")
    os.environ["HUB_KERNELS_STRICT"] = "1"
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    prompts(lengths)
    small_calls()
    decoding()
    backends(lengths)


if __name__ == "__main__":
    main()
