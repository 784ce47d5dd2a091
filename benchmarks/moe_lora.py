"""LoRA on the experts of a real model, on the CPU: the loss, time and memory of a step, stock PEFT beside ours.

python benchmarks/moe_lora.py book.txt

Both start from the same adapters, read the same new tokens at each step, and take turns, so that they share any noise.
At the end, stock code reads our adapter from its files.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor

import hub_kernels
from hub_kernels.bench.memory import watch_memory
from hub_kernels.bench.sides import running
from hub_kernels.bench.timing import watch_cores

RANK, RATE = 8, 3e-4
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


class Run:
    """One side's own adapters and optimizer. The frozen weights are shared."""

    def __init__(self, model: Any, *, ours: bool) -> None:
        self.model, self.ours = model, ours
        self.adapters = [weight for weight in model.parameters() if weight.requires_grad]
        self.values = [weight.detach().clone() for weight in self.adapters]
        self.optimizer = torch.optim.AdamW(self.adapters, lr=RATE, weight_decay=0, fused=True)
        self.seconds: list[float] = []
        self.cpu_seconds: list[float] = []

    def loss(self, ids: Tensor, *, train: bool) -> float:
        for weight, value in zip(self.adapters, self.values, strict=True):
            weight.data = value
        with running(self.model, "ours" if self.ours else "stock"), torch.set_grad_enabled(train):
            start, cpu_start = time.perf_counter(), time.process_time()
            loss = self.model(input_ids=ids[None], labels=ids[None], use_cache=False).loss
            if train:
                loss.backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.seconds.append(time.perf_counter() - start)
                self.cpu_seconds.append(time.process_time() - cpu_start)
        return float(loss.detach())

    def peak_bytes(self, ids: Tensor) -> int | None:
        """Of one more step: the weights, the adapters, the optimizer's state, and the pages that the step adds."""
        held = [*self.model.parameters(), *(one for state in self.optimizer.state.values() for one in state.values())]
        most = watch_memory(torch.device("cpu"))
        self.loss(ids, train=True)
        return None if (added := most()) is None else added + sum(one.nbytes for one in held)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "text", type=Path, help="a file in UTF-8, with a row of tokens for each step and one to hold out"
    )
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--steps", type=int, default=5, help="the first is not timed")
    parser.add_argument("--length", type=int, default=512, help="tokens in a step")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="of the frozen weights")
    options = parser.parse_args()
    if min(options.steps, options.length) < 2:
        parser.error(f"expected --steps and --length of at least 2, got {options.steps} and {options.length}")
    try:
        text = options.text.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"expected a text file in UTF-8: {error}")
    tokens = transformers.AutoTokenizer.from_pretrained(options.model).encode(text, verbose=False)
    if len(tokens) < (needed := (options.steps + 1) * options.length):
        parser.error(f"expected {needed} tokens, got {len(tokens)}; give a longer text, or lower --steps or --length")
    os.environ["HUB_KERNELS_STRICT"] = "1"

    torch.manual_seed(0)
    rows = torch.tensor(tokens).unfold(0, options.length, options.length)
    held_out, *batches = rows[torch.randperm(len(rows))[: options.steps + 1]]
    base = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, options.dtype))
    size = sum(weight.nbytes for weight in base.parameters())
    model = get_peft_model(base, LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=[], target_parameters=EXPERTS))
    stock, ours = runs = Run(model, ours=False), Run(model, ours=True)
    print(f"CPU, {torch.get_num_threads()} threads; torch {torch.__version__}; transformers {transformers.__version__}")
    print(
        f"{options.dtype}; rank {RANK}; {options.length} tokens; stock experts: {base.config._experts_implementation}"
    )

    def report(label: str, *figures: float) -> None:
        print(f"{label:20}" + "".join(f"{figure:14.4f}" for figure in figures), flush=True)

    print(f"{'':20}" + "".join(f"{name:>14}" for name in ("stock loss", "our loss", "stock, s", "ours, s")))
    report("held out, before", *(run.loss(held_out, train=False) for run in runs))
    was_busy = watch_cores()
    for step, ids in enumerate(batches, 1):
        losses = [run.loss(ids, train=True) for run in runs]
        report(f"step {step}", *losses, stock.seconds[-1], ours.seconds[-1])
    report("held out, after", *(run.loss(held_out, train=False) for run in runs))
    busy = was_busy()

    for label, clock in (("Median step", "seconds"), ("In CPU time", "cpu_seconds")):
        before, after = (statistics.median(getattr(run, clock)[1:]) for run in runs)
        print(f"{label}: stock {before:.2f} s, ours {after:.2f} s, {before / after:.2f} times as fast")
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)  # which holds our adapters, as ours ran last
        for label, run in (("stock", stock), ("ours", ours)):
            if (peak := run.peak_bytes(batches[0])) is not None:
                print(f"Peak memory, {label}: {peak / 2**30:.2f} GiB, {peak / size:.2f} times the model")
        reader = Run(PeftModel.from_pretrained(model.unload(), folder, is_trainable=True), ours=False)
    print(f"Held out, with our adapter in stock code: {reader.loss(held_out, train=False):.4f}")
    for kernel in hub_kernels.loaded():
        print(f"kernel: {kernel.name} {kernel.version}, {kernel.variant}, origin {kernel.origin}")
    if busy:
        print("Other processes held the cores, so the times mislead.")


if __name__ == "__main__":
    main()
