"""The 1.5B MIMO Mamba-3 in bfloat16 with random weights: first token, prefill, decoding and training.

Install or build the `ssm` kernel first, or the time to the first token includes its build.
"""

import argparse
import json
import time
import timeit
from collections.abc import Callable

import torch
from gpu_timing import Call, copy_bytes_per_ms, row, wall_ms
from transformers import AutoModelForCausalLM

import hub_kernels
from hub_kernels.models import Mamba3Cache, Mamba3Config, Mamba3Decoder, Mamba3ForCausalLM

FULL = Mamba3Config(hidden_size=2048, num_hidden_layers=24, intermediate_size=3840, is_mimo=True)
TINY = Mamba3Config(vocab_size=256, hidden_size=64, num_hidden_layers=4, intermediate_size=128, is_mimo=True)
BATCH = 4


class Bench:
    def __init__(self, config: Mamba3Config, device: str, length: int) -> None:
        torch.manual_seed(0)
        with torch.device(device):
            self.model: Mamba3ForCausalLM = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
            self.ids = torch.randint(config.vocab_size, (BATCH, length))
        self.on_gpu = device == "cuda"
        self.limit_ms: float | None = None

    def once_s(self, call: Call) -> float:
        self.ids[0, 0].item()  # waits for the device
        start = time.perf_counter()
        call()
        self.ids[0, 0].item()
        return time.perf_counter() - start

    def report(self, name: str, call: Call, tokens: int, *, against_limit: bool = False) -> None:
        """The median of three calls on the host's clock, after one to warm up."""
        call()
        ms = wall_ms(call, 3) if self.on_gpu else 1e3 * sorted(timeit.repeat(call, number=1, repeat=3))[1]
        share = f"{self.limit_ms * tokens / ms:.1%}" if against_limit and self.limit_ms else ""
        row(name, round(1e3 * tokens / ms), ms / tokens, share)

    def first_token(self) -> None:
        seconds = self.once_s(lambda: self.model.generate(self.ids[:1], max_new_tokens=1))
        origins = [f"{kernel.name} from {kernel.origin}" for kernel in hub_kernels.loaded()]
        print(f"First token of the process, after a prompt of {self.ids.shape[1]}: {seconds:.2f} s ({origins[0]})")

    def bandwidth_limit(self) -> None:
        weights, rate = sum(weight.nbytes for weight in self.model.parameters()), copy_bytes_per_ms()
        self.limit_ms = weights / rate
        print(f"{torch.cuda.get_device_name()}: {weights / 1e9:.2f} GB of weights at {rate / 1e9:.2f} TB/s")

    @torch.no_grad()
    def prefill(self) -> None:
        for ids in (self.ids[:1], self.ids):
            self.report(f"Prefill, {list(ids.shape)}", lambda ids=ids: self.model(ids, logits_to_keep=1), ids.numel())

    def train(self) -> None:
        optimizer = torch.optim.AdamW(self.model.train().parameters(), 1e-5, fused=True)

        def step() -> None:
            self.model(self.ids, labels=self.ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        self.report(f"Training with AdamW, {list(self.ids.shape)}", step, self.ids.numel())
        self.model.eval()

    @torch.no_grad()
    def greedy(self, name: str, step: Callable[[torch.Tensor], torch.Tensor], count: int) -> None:
        def loop() -> None:
            token = self.ids[:1, :1]
            for _ in range(count):
                token = step(token).argmax(-1, keepdim=True)

        self.report(f"Decoding, {name}", loop, count, against_limit=True)

    def decode_eagerly(self) -> None:
        cache = Mamba3Cache(self.model.config)
        self.greedy("no graph", lambda token: self.model(token, cache=cache).logits[:, -1], 8)

    def decode(self, name: str, compile: bool | dict) -> None:
        made = []
        seconds = self.once_s(lambda: made.append(Mamba3Decoder(self.model, compile=compile)))
        decoder = made.pop()
        self.greedy(f"{name} (ready in {seconds:.1f} s)", decoder, 64)
        prompt = self.ids[:1, :1]
        self.report("  in `generate`", lambda: decoder.generate(prompt, max_new_tokens=64), 64, against_limit=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a tiny model on the CPU, to check this script")
    parser.add_argument("--no-compile", action="store_true", help="leave out the compiled decoder")
    parser.add_argument(
        "--options", type=json.loads, nargs="+", default=[{}], help="Inductor's options as JSON, for a decoder each"
    )
    arguments = parser.parse_args()

    bench = Bench(TINY, "cpu", 64) if arguments.tiny else Bench(FULL, "cuda", 2048)
    bench.first_token()
    if bench.on_gpu:
        bench.bandwidth_limit()
    row("Work", "Tokens a second", "ms a token", "Of the weight-bandwidth limit")
    bench.prefill()
    bench.decode_eagerly()
    bench.decode("graph", False)
    bench.train()
    for options in [] if arguments.no_compile else arguments.options:
        bench.decode(f"compiled graph{f' with {options}' if options else ''}", options)


if __name__ == "__main__":
    main()
