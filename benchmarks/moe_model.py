"""A random-weight Qwen3-MoE of real width: generation and a whole training step, stock experts beside ours.

python benchmarks/moe_model.py [--tiny]
"""

import argparse
import statistics
from typing import Any

import torch
import transformers
from torch import Tensor

import hub_kernels
from hub_kernels.demo.measure import agreement, generate, now, our_kernels

# Qwen3-30B-A3B with 4 of its 48 layers, and a twelfth of its vocabulary so that the head keeps its share of the time.
REAL: dict[str, Any] = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 12672,
}
TINY = REAL | {"hidden_size": 64, "moe_intermediate_size": 24, "num_attention_heads": 4, "head_dim": 16}
NEW_TOKENS = 32
SEQUENCES = 4
WARM_UP_STEPS, TIMED_STEPS = 2, 7


def report(label: str, stock: float, ours: float, digits: int = 1) -> None:
    print(f"{label:34}{stock:12.{digits}f}{ours:12.{digits}f}{ours / stock:14.2f}", flush=True)


def compare_generation(model: Any, prompt: Tensor) -> None:
    model.eval()
    stock = generate(model, prompt, NEW_TOKENS)
    with our_kernels(model):
        ours = generate(model, prompt, NEW_TOKENS)
    for kernel in hub_kernels.loaded():
        print(f"kernel: {kernel.name} {kernel.version}, {kernel.variant}, origin {kernel.origin}")
    match = agreement(model, prompt, stock.tokens)
    print(
        f"logits: same top token at {match.same_top_token} of {match.positions} positions; difference "
        f"{match.mean_logit_difference:.4f} on average, {match.max_logit_difference:.3f} at most; "
        f"standard deviation {match.logit_std:.2f}"
    )
    same = next((n for n, (a, b) in enumerate(zip(stock.tokens, ours.tokens, strict=True)) if a != b), NEW_TOKENS)
    print(f"greedy generation: the first {same} of {NEW_TOKENS} tokens are the same\n")
    print(f"{'':34}{'stock':>12}{'ours':>12}{'ours / stock':>14}")
    report(f"prefill of {prompt.numel()}, tokens/s", stock.prefill_rate, ours.prefill_rate, 0)
    assert stock.decode_rate and ours.decode_rate
    report("decode, tokens/s", stock.decode_rate, ours.decode_rate)


def train(model: Any, optimizer: torch.optim.Optimizer, batch: Tensor) -> dict[str, float]:
    on_gpu = batch.is_cuda
    passes, steps = [], []
    for step in range(WARM_UP_STEPS + TIMED_STEPS):
        if on_gpu and step == WARM_UP_STEPS:
            torch.cuda.reset_peak_memory_stats()
        optimizer.zero_grad()
        start = now(batch.device)
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        passes.append(now(batch.device) - start)
        optimizer.step()
        steps.append(now(batch.device) - start)
    figures = {
        f"training step of {batch.numel()}, ms": 1e3 * statistics.median(steps[WARM_UP_STEPS:]),
        "  forward and backward, ms": 1e3 * statistics.median(passes[WARM_UP_STEPS:]),
    }
    if on_gpu:
        figures["  peak memory, GiB"] = torch.cuda.max_memory_allocated() / 2**30
    norms = [torch.linalg.vector_norm(weight.grad, dtype=torch.float32) for weight in model.parameters()]
    return figures | {"  loss": loss.item(), "  gradient norm": torch.stack(norms).norm().item()}


def compare_training(model: Any, batch: Tensor) -> None:
    model.train()
    # A rate of zero costs the same, and leaves both runs with the same weights and routing.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    stock = train(model, optimizer, batch)
    with our_kernels(model):
        ours = train(model, optimizer, batch)
    for label in stock:
        report(label, stock[label], ours[label], 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a narrow model, to try the script on a CPU")
    tiny = parser.parse_args().tiny
    if not tiny and not torch.cuda.is_available():
        parser.error("expected an NVIDIA GPU with 40 GB of memory, found none; pass --tiny to run on the CPU")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    sizes, length = (TINY, 64) if tiny else (REAL, 2048)

    torch.manual_seed(0)
    with device:
        config = transformers.Qwen3MoeConfig(**sizes, norm_topk_prob=True, eos_token_id=None)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        batch = torch.randint(config.vocab_size, (SEQUENCES, length))
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"{hardware}; torch {torch.__version__}; transformers {transformers.__version__}")
    print(f"bfloat16; stock experts: {model.config._experts_implementation}; {sizes}")
    compare_generation(model, batch[:1])
    compare_training(model, batch)
    for kernel in hub_kernels.loaded():
        for op, reason in kernel.fallbacks:
            print(f"{op} ran in plain PyTorch: {reason}")


if __name__ == "__main__":
    main()
