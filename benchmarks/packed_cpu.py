"""Decoding and prefill on the CPU, of one checkpoint in bf16 and packed by `PackedConfig("int4")`.

    python benchmarks/packed_cpu.py ibm-granite/granite-3.1-1b-a400m-instruct

Both models run on our kernels, and take turns. Decoding is timed as a whole greedy call after a prompt of 8 tokens,
with no token that ends it.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hub_kernels
from hub_kernels.bench.setting import hardware_name
from hub_kernels.bench.timing import now

CPU = torch.device("cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a Hub id or a folder")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--prefill-tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    hub_kernels.enable()
    load = partial(AutoModelForCausalLM.from_pretrained, arguments.model, dtype=torch.bfloat16)
    models = {"bf16": load(), "int4": load(quantization_config=hub_kernels.PackedConfig("int4"))}
    text = argparse.__doc__ * (1 + arguments.prefill_tokens // 256)  # Real text routes unevenly.
    ids = AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt").input_ids

    def decode(model: Any) -> int:
        tokens = model.generate(ids[:, :8], max_new_tokens=arguments.new_tokens, do_sample=False, eos_token_id=None)
        return tokens.shape[1] - 8

    @torch.no_grad()
    def prefill(model: Any) -> int:
        prompt = ids[:, : arguments.prefill_tokens]
        model(prompt, logits_to_keep=1)
        return prompt.shape[1]

    print(f"{hardware_name(CPU)}: tokens a second, as the median (least to most)")
    for job in (decode, prefill):
        turns = [[rate_of(job, model) for model in models.values()] for _ in range(1 + arguments.rounds)][1:]
        rates = dict(zip(models, zip(*turns, strict=True), strict=True))
        medians = {name: statistics.median(values) for name, values in rates.items()}
        cells = [f"{name} {medians[name]:.1f} ({min(one):.1f} to {max(one):.1f})" for name, one in rates.items()]
        print(f"{job.__name__}: {', '.join(cells)}: {medians['int4'] / medians['bf16']:.2f}x", flush=True)


def rate_of(job: Callable[[Any], int], model: Any) -> float:
    start = now(CPU)
    return job(model) / (now(CPU) - start)


if __name__ == "__main__":
    main()
