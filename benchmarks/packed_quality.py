"""A trained model's loss on a text: as it is, packed by `PackedConfig("int4")`, and rounded to bitsandbytes' NF4.

    python benchmarks/packed_quality.py ibm-granite/granite-3.1-1b-a400m-instruct book.txt

It needs bitsandbytes. Both roundings get the same weights, and both take 4.5 bits for each. All three sides then
compute in float32, so that only the weights differ.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import hub_kernels
from hub_kernels.bench.setting import hardware_name, pick_device
from hub_kernels.integrations.packed.places import packed_weights


def losses(model: Any, rows: Tensor) -> Tensor:
    return torch.stack([model(input_ids=row[None], labels=row[None], use_cache=False).loss for row in rows])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a Hub id or a folder")
    parser.add_argument("texts", type=Path, nargs="+", help="UTF-8 files")
    parser.add_argument("--rows", type=int, default=24, help="spread evenly over each text (24)")
    parser.add_argument("--length", type=int, default=256, help="tokens in a row (256)")
    parser.add_argument("--device", help="by default the GPU, or else the CPU")
    arguments = parser.parse_args()
    device, tokenizer = pick_device(arguments.device), AutoTokenizer.from_pretrained(arguments.model)
    texts = {}
    for path in arguments.texts:
        tokens = tokenizer(path.read_text("utf-8"), return_tensors="pt", verbose=False).input_ids[0].to(device)
        if len(tokens) < arguments.rows * arguments.length:
            parser.error(f"expected {arguments.rows * arguments.length} tokens in {path}, got {len(tokens)}")
        rows = tokens.unfold(0, arguments.length, arguments.length)
        texts[path.name] = rows[torch.linspace(0, len(rows) - 1, arguments.rows).long()]

    hub_kernels.enable()
    options, start = {"dtype": torch.bfloat16, "device_map": device}, time.monotonic()
    model = AutoModelForCausalLM.from_pretrained(
        arguments.model, quantization_config=hub_kernels.PackedConfig("int4"), **options
    )
    print(f"{hardware_name(device)}: packed in {time.monotonic() - start:.0f} s", flush=True)
    names = [name for name, *_ in packed_weights(model)]
    model = model.to(torch.float32).dequantize()
    results = {"int4": {text: losses(model, rows) for text, rows in texts.items()}}
    del model
    model = AutoModelForCausalLM.from_pretrained(arguments.model, **options).float()
    results["16 bits"] = {text: losses(model, rows) for text, rows in texts.items()}
    for weight in map(model.get_parameter, names):
        weight.copy_(dequantize_4bit(*quantize_4bit(weight.contiguous(), blocksize=64, quant_type="nf4")))
    results["NF4"] = {text: losses(model, rows) for text, rows in texts.items()}

    for text in texts:
        gaps = results["int4"][text] - results["NF4"][text]
        means = ", ".join(f"{side} {results[side][text].mean():.4f}" for side in ("16 bits", "int4", "NF4"))
        print(f"{text}: {means}; int4 - NF4 is {gaps.mean():+.4f}, give or take {gaps.std() / len(gaps) ** 0.5:.4f}")


if __name__ == "__main__":
    main()
