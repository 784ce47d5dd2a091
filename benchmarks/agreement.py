"""Compares a real language model on our kernels with stock: its loss on held-out text, before and after fine-tuning.

    python benchmarks/agreement.py HuggingFaceTB/SmolLM2-135M-Instruct book.txt
    python benchmarks/agreement.py HuggingFaceTB/SmolLM2-135M-Instruct book.txt --times --dtype bfloat16

Each side loads the model afresh, and trains all its weights on the same batches from the text's start. The held-out
batches come from its end. The exit status is 1 if a loss differs by more than the dtype's bound.

With --times, it instead times calls with labels, with and without a read of the logits, on the process's CPU clock.
"""

import argparse
import gc
import itertools
import os
import statistics
import sys
import time
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import hub_kernels

BOUNDS = {"float32": 1e-3, "bfloat16": 1e-2}  # relative to stock's loss


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a Hub id or a folder")
    parser.add_argument("text", type=Path, help="a file in UTF-8")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=BOUNDS, default="float32")
    parser.add_argument("--batch", type=int, default=4, help="rows in a batch")
    parser.add_argument("--length", type=int, default=272, help="tokens in a row")
    parser.add_argument("--steps", type=int, default=4, help="of training, or of turns with --times")
    parser.add_argument("--held-out", type=int, default=1, help="batches")
    parser.add_argument("--rate", type=float, default=0.01, help="of SGD, with the gradient's norm clipped to 1")
    parser.add_argument("--times", action="store_true")
    parser.add_argument("--layers", type=int, help="keep only the first layers, which magnifies the head's share")
    options = parser.parse_args()
    if min(options.batch, options.length - 1, options.steps, options.held_out) < 1:
        parser.error("expected at least 2 tokens in a row, and at least 1 row, step and held-out batch")
    if options.times and options.device != "cpu":
        parser.error(f"expected --device cpu with --times, got {options.device}; use whole_models.py for a GPU")
    return options


def batches_of(options: argparse.Namespace) -> tuple[Tensor, Tensor]:
    """Those for training, and the held-out ones."""
    ids = AutoTokenizer.from_pretrained(options.model)(options.text.read_text("utf-8"), verbose=False).input_ids
    shape, size = (-1, options.batch, options.length), options.batch * options.length
    if len(ids) < (needed := (options.steps + options.held_out) * size):
        raise SystemExit(f"expected a text of at least {needed} tokens, got {len(ids)}; lower --steps or --length")
    tokens = torch.tensor(ids, device=options.device)
    return tokens[: options.steps * size].view(shape), tokens[-options.held_out * size :].view(shape)


def load(options: argparse.Namespace, ours: bool) -> PreTrainedModel:
    layers = {"num_hidden_layers": options.layers} if options.layers else {}
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype, **layers).to(options.device)
    (hub_kernels.enable if ours else hub_kernels.disable)(model)
    return model


@torch.no_grad()
def held_out_loss(model: PreTrainedModel, batches: Tensor) -> float:
    return statistics.mean(model(ids, labels=ids, use_cache=False).loss.item() for ids in batches)


def fine_tune(model: PreTrainedModel, training: Tensor, held_out: Tensor, rate: float) -> dict[str, float]:
    """The model stays in eval mode, so that no dropout tells the sides apart."""
    losses, optimizer = {"held out, before": held_out_loss(model, held_out)}, torch.optim.SGD(model.parameters(), rate)
    for step, ids in enumerate(training, 1):
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        losses[f"step {step}"] = loss.item()
    return losses | {"held out, after": held_out_loss(model, held_out)}


def compare_losses(options: argparse.Namespace, training: Tensor, held_out: Tensor) -> bool:
    stock = fine_tune(load(options, ours=False), training, held_out, options.rate)
    gc.collect()
    ours = fine_tune(model := load(options, ours=True), training, held_out, options.rate)
    print(hub_kernels.report(model), f"\n\n{'Loss':18}{'Stock':>10}{'Ours':>10}  Relative difference")
    differences = {name: abs(ours[name] / stock[name] - 1) for name in stock}
    for name, difference in differences.items():
        print(f"{name:18}{stock[name]:10.6f}{ours[name]:10.6f}  {difference:.1e}")
    return all(difference <= BOUNDS[options.dtype] for difference in differences.values())


def seconds(model: PreTrainedModel, ids: Tensor, trains: bool, reads: bool) -> float:
    start = time.process_time()
    with torch.set_grad_enabled(trains):
        outputs = model(ids, labels=ids, use_cache=False)
    if reads:
        outputs.logits[:, -1].argmax(-1)
    if trains:
        outputs.loss.backward()
        model.zero_grad()
    return time.process_time() - start


def compare_times(options: argparse.Namespace, ids: Tensor) -> None:
    """A model learns from its first two calls whether the logits are read, so those are shown apart."""
    print(f"{'':28}{'Stock, s':>9}{'Ours, s':>9}{'Gain':>6}{'In the first two calls':>24}")
    stock = load(options, ours=False)
    for model in (stock, load(options, ours=True)):
        seconds(model, ids, trains=True, reads=False)
    for trains, reads in itertools.product((False, True), repeat=2):
        sides = stock, load(options, ours=True)
        turns = [[seconds(model, ids, trains, reads) for model in sides] for _ in range(2 + options.steps)]
        theirs, ours = map(statistics.median, zip(*turns[2:], strict=True))
        first, later = (statistics.median(a / b for a, b in part) for part in (turns[:2], turns[2:]))
        name = f"{'Training' if trains else 'Forward'}, logits {'read' if reads else 'unread'}"
        print(f"{name:28}{theirs:9.2f}{ours:9.2f}{later:6.2f}{first:24.2f}", flush=True)


def main() -> None:
    options = parse_arguments()
    os.environ["HUB_KERNELS_STRICT"] = "1"
    training, held_out = batches_of(options)
    print(f"{options.model} in {options.dtype} on {options.device}, {options.batch} x {options.length} tokens a batch")
    if options.times:
        compare_times(options, training[0])
    elif not compare_losses(options, training, held_out):
        sys.exit(f"expected every loss within {BOUNDS[options.dtype]} of stock's")


if __name__ == "__main__":
    main()
