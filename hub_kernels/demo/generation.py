"""The task of a language model: to answer a prompt, greedily."""

import statistics
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from rich.table import Column, Table
from rich.text import Text
from torch import Tensor

from ..bench.model.jobs import OURS, STOCK
from ..bench.sides import running
from ..bench.timing import now
from ..integrations.experts_name import switchable_configs
from .model import LanguageModel
from .report import plain
from .task import Sides

_CPU_TURN_TOKENS = 12
_MORE = "For multi-resolution attention, run `hub-kernels demo mra`."


class Generate:
    def __init__(self, language_model: LanguageModel, prompt: str, new_tokens: int) -> None:
        self.model, self.has_random_weights = language_model.model, language_model.tokenizer is None
        self.sides: Sides = {side: partial(running, self.model, side) for side in (STOCK, OURS)}
        self._prompt, self._new_tokens = language_model.encode(prompt, new_tokens), new_tokens
        self._decode = language_model.decode

    def trial(self, side: str) -> list[int]:
        return self._generate(self._new_tokens)[0]

    def time(self, side: str) -> list[float]:
        """The seconds that each new token took. The first is the prefill."""
        if not self._prompt.is_cuda:
            return self._generate(min(self._new_tokens, _CPU_TURN_TOKENS))[1]
        self._generate(self._new_tokens)  # A switch drops whatever a side had set up on the GPU.
        return self._generate(self._new_tokens)[1]

    def results(self, trials: dict[str, list[int]], times: dict[str, list[list[float]]]) -> dict[str, Any]:
        configs = switchable_configs(self.model.modules())
        results = {
            "stock_implementation": next((config._experts_implementation for config in configs), None),
            "prompt_tokens": self._prompt.numel(),
            "agreement": self._agreement(trials[STOCK]),
        }
        for side, tokens in trials.items():
            steps = [seconds for turn in times[side] for seconds in turn[1:]]
            results[side] = {
                "text": self._decode(tokens),
                "tokens": tokens,
                "prefill_rate": self._prompt.numel() / statistics.median(turn[0] for turn in times[side]),
                "decode_rate": 1 / statistics.median(steps) if steps else None,
            }
        return results

    def present(self, results: dict[str, Any]) -> tuple[Table, list[str]]:
        stock, ours, match, experts = (results[key] for key in (STOCK, OURS, "agreement", "stock_implementation"))
        table = Table(
            Column(style="bold", no_wrap=True),
            Column(Text(f"stock ({experts})" if experts else "stock"), ratio=1, overflow="fold"),
            Column("hub-kernels", ratio=1, overflow="fold"),
            expand=True,
            show_lines=True,
        )
        table.add_row("Output", Text(plain(stock["text"])), Text(plain(ours["text"])))
        prefill = f"Prefill\n{results['prompt_tokens']} tokens"
        table.add_row(prefill, *_rates(stock["prefill_rate"], ours["prefill_rate"]))
        table.add_row("Decode", *_rates(stock["decode_rate"], ours["decode_rate"]))
        summary = (
            f"Agreement: reading the same text, both pick the same next token at {match['same_top_token']} of "
            f"{match['positions']} positions ({match['same_top_token'] / match['positions']:.0%}). Logits differ by "
            f"{match['mean_logit_difference']:.2g} on average and {match['max_logit_difference']:.2g} at most; "
            f"their standard deviation is {match['logit_std']:.2g}."
        )
        if stock["tokens"] != ours["tokens"]:
            summary += " One different token is enough to send the two texts their own ways."
        return table, [summary, "", _MORE]

    def _generate(self, new_tokens: int) -> tuple[list[int], list[float]]:
        prompt = self._prompt
        times = [now(prompt.device)]

        def clock(_: Tensor, scores: Tensor) -> Tensor:
            times.append(now(prompt.device))
            return scores

        out = self.model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=new_tokens,
            do_sample=False,
            num_beams=1,
            logits_processor=[clock],
            return_dict_in_generate=False,
        )
        return out[0, prompt.shape[1] :].tolist(), [end - start for start, end in pairwise(times)]

    @torch.no_grad()
    def _agreement(self, continuation: list[int]) -> dict[str, float]:
        """How the sides' logits compare when both read the same tokens."""
        tokens, logits = torch.cat([self._prompt, self._prompt.new_tensor([continuation])], dim=1), []
        for switched in self.sides.values():
            with switched():
                logits.append(self.model(input_ids=tokens, use_cache=False).logits[0].float())
        stock, ours = logits
        difference = (ours - stock).abs()
        return {
            "positions": len(stock),
            "same_top_token": int((ours.argmax(-1) == stock.argmax(-1)).sum()),
            "mean_logit_difference": float(difference.mean()),
            "max_logit_difference": float(difference.max()),
            "logit_std": float(stock.std()),
        }


def _rates(stock: float | None, ours: float | None) -> tuple[Text, Text]:
    cells = [Text("too few tokens" if rate is None else f"{rate:,.1f} tokens/s") for rate in (stock, ours)]
    if stock and ours:
        cells[1].append(f"  {ours / stock:.2f}x", style="bold")
    return cells[0], cells[1]
