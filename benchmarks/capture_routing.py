"""Save the routing of a real MoE model on real text, so that kernels can be timed on a realistic, uneven load.

    python benchmarks/capture_routing.py --out routing.safetensors [--text FILE]

The file holds "layer<N>.index" (uint8) and "layer<N>.weights" (float32), both [tokens, top_k], for the first and last
layers and for those with the least, median and most skew.
"""

import argparse
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SEQUENCE_LENGTH = 1024

Routing = tuple[Tensor, Tensor]  # top_k_index, top_k_weights


def capture(model: nn.Module, tokens: Tensor) -> list[Routing]:
    """What each experts layer is given, with the tokens cut into sequences as in a training batch."""
    layers = [module for name, module in model.named_modules() if name.endswith(".experts")]
    calls: list[list[tuple[Tensor, ...]]] = [[] for _ in layers]

    def record(seen: list[tuple[Tensor, ...]], _: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        seen.append(arguments[1:])

    for layer, seen in zip(layers, calls, strict=True):
        layer.register_forward_pre_hook(partial(record, seen))
    with torch.inference_mode():
        for sequence in tokens.split(SEQUENCE_LENGTH):
            model(sequence[None], use_cache=False)
    return [(torch.cat([call[0] for call in seen]), torch.cat([call[1] for call in seen])) for seen in calls]


def skew(index: Tensor, experts: int) -> float:
    """The standard deviation of the experts' loads over their mean."""
    load = index.flatten().bincount(minlength=experts).float()
    return float(load.std() / load.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="the safetensors file to write")
    parser.add_argument("--text", type=Path, help="a UTF-8 text file; by default, Python's language reference")
    parser.add_argument("--tokens", type=int, default=8192)
    args = parser.parse_args()

    try:
        text = args.text.read_text(encoding="utf-8-sig") if args.text else "\n\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"expected --text to be a readable UTF-8 file: {error}")
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text).input_ids)
    if not 0 < args.tokens <= len(tokens):
        parser.error(f"expected --tokens from 1 to the text's {len(tokens)}, got {args.tokens}; give a longer --text")
    args.out.parent.mkdir(parents=True, exist_ok=True)

    model = AutoModel.from_pretrained(MODEL, dtype=torch.float32)
    routings = capture(model, tokens[: args.tokens])
    experts = model.config.num_local_experts
    by_skew = sorted(range(len(routings)), key=lambda layer: skew(routings[layer][0], experts))
    tensors = {}
    for layer in sorted({0, len(routings) - 1, by_skew[0], by_skew[len(by_skew) // 2], by_skew[-1]}):
        index, weights = routings[layer]
        tensors[f"layer{layer}.index"], tensors[f"layer{layer}.weights"] = index.to(torch.uint8), weights.float()
        load = index.flatten().bincount(minlength=experts)
        print(f"layer {layer:2}: skew {skew(index, experts):.2f}, {load.min()} to {load.max()} tokens an expert")
    metadata = {"version": "1", "model": MODEL, "experts": str(experts), "most_skewed": f"layer{by_skew[-1]}"}
    save_file(tensors, args.out, metadata)


if __name__ == "__main__":
    main()
