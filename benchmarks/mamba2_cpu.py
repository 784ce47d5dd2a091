"""Times a Mamba-2 backbone of the 130M shape on the CPU: the installed transformers, and the same after `enable`.

    python benchmarks/mamba2_cpu.py
    python benchmarks/mamba2_cpu.py --layers 4 --train

Each side runs in a process of its own, on the same random weights and tokens. The peak is resident memory above that of
the weights and the loaded libraries (Linux). transformers 5.17 needs minutes and 7 GB for the default size.
"""

import argparse
import ctypes
import inspect
import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from moe_cpu import cpu_name

import hub_kernels

SHAPE = {"hidden_size": 768, "num_heads": 24, "head_dim": 64, "state_size": 128, "n_groups": 1, "vocab_size": 50288}
DECODE_STEPS = 16


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--train", action="store_true", help="add the backward pass")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=2, help="after a short input that warms up; the fastest counts")
    return parser.parse_args()


def high_water_mib() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def cache_argument(model: Any) -> dict[str, Any]:
    """An empty cache, under the name that this release of transformers gives it."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "cache_params"
    return {name: transformers.DynamicCache(config=model.config)}


def measure(options: argparse.Namespace, ours: bool) -> tuple[list[float], Any]:
    """The seconds and the peak of the whole input, the milliseconds of a decode step, and the last token's output."""
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    config = transformers.Mamba2Config(**SHAPE, num_hidden_layers=options.layers)
    model = transformers.Mamba2Model(config).to(getattr(torch, options.dtype)).train(options.train)
    ids = torch.randint(config.vocab_size, (options.batch, options.length))
    if ours:
        hub_kernels.enable(model)
    last = torch.empty(options.batch, config.hidden_size)

    def run(ids: torch.Tensor) -> None:
        with torch.set_grad_enabled(options.train):
            hidden = model(ids, use_cache=False).last_hidden_state
        if options.train:
            hidden.backward(torch.ones_like(hidden))
        last.copy_(hidden.detach()[:, -1])

    run(ids[:, :8])
    ctypes.CDLL(None).malloc_trim(0)  # what the warm-up has freed would hide part of the peak
    Path("/proc/self/clear_refs").write_text("5")  # lowers the mark to what is resident now
    before = high_water_mib()
    fastest = min(seconds(lambda: run(ids)) for _ in range(options.rounds))
    peak = high_water_mib() - before

    cache = cache_argument(model)
    with torch.no_grad():
        model.eval()(ids[:, :8], **cache)
        step = statistics.median(seconds(lambda: model(ids[:, :1], **cache)) for _ in range(DECODE_STEPS))
    return [fastest, peak, 1e3 * step], last.numpy()


def main() -> None:
    options = parse_arguments()
    os.environ["HUB_KERNELS_STRICT"] = "1"
    hub_kernels.get_kernel("ssm", device="cpu")
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{cpu_name()}, {torch.backends.cpu.get_cpu_capability()}, {versions}\n{options}")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        (stock, expected), (ours, got) = (pool.submit(measure, options, side).result() for side in (False, True))
    print(f"{'':20} {'stock':>9} {'ours':>9} {'gain':>7}")
    for name, slow, fast in zip(("whole input, s", "its peak, MiB", "decode step, ms"), stock, ours, strict=True):
        print(f"{name:20} {slow:9.2f} {fast:9.2f} {slow / fast:6.1f}x")
    difference = abs(got - expected).max() / abs(expected).max()
    print(f"The last token's outputs differ by at most {difference:.1e} of the largest.")


if __name__ == "__main__":
    main()
