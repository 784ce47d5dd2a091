"""Measures a language model on its stock experts and on ours."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..bench.timing import now, watch_cores
from ..integrations import disable, enable

_WARM_UP_TOKENS = 3
_PREFILL_RUNS = 3


@dataclass(frozen=True)
class Run:
    """A greedy generation. Rates are tokens a second, from median times; one new token has no decode rate."""

    tokens: list[int]
    prefill_rate: float
    decode_rate: float | None
    machine_busy: bool


@dataclass(frozen=True)
class Agreement:
    """How the two models' logits compare when both read the same tokens."""

    positions: int
    same_top_token: int
    mean_logit_difference: float
    max_logit_difference: float
    logit_std: float


@contextmanager
def our_kernels(model: Any) -> Iterator[None]:
    enable(model)
    try:
        yield
    finally:
        disable(model)


def generate(model: Any, prompt: Tensor, max_new_tokens: int) -> Run:
    # A GPU's attention library may prepare a plan for each new length, which would cost only whoever goes first.
    _timed_generate(model, prompt, max_new_tokens if prompt.is_cuda else min(max_new_tokens, _WARM_UP_TOKENS))
    was_busy = watch_cores()
    prefills = [_timed_generate(model, prompt, 1)[1][0] for _ in range(_PREFILL_RUNS - 1)]
    tokens, (prefill, *steps) = _timed_generate(model, prompt, max_new_tokens)
    prefill_rate = prompt.numel() / statistics.median([*prefills, prefill])
    return Run(tokens, prefill_rate, 1 / statistics.median(steps) if steps else None, was_busy())


def _timed_generate(model: Any, prompt: Tensor, max_new_tokens: int) -> tuple[list[int], list[float]]:
    """The new tokens, and the seconds that each took."""
    times = [now(prompt.device)]

    def clock(_: Tensor, scores: Tensor) -> Tensor:
        times.append(now(prompt.device))
        return scores

    out = model.generate(
        input_ids=prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=max_new_tokens,
        do_sample=False,
        num_beams=1,
        logits_processor=[clock],
        return_dict_in_generate=False,
    )
    return out[0, prompt.shape[1] :].tolist(), [end - start for start, end in pairwise(times)]


@torch.no_grad()
def agreement(model: Any, prompt: Tensor, continuation: list[int]) -> Agreement:
    tokens = torch.cat([prompt, prompt.new_tensor([continuation])], dim=1)
    stock = model(input_ids=tokens, use_cache=False).logits[0].float()
    with our_kernels(model):
        ours = model(input_ids=tokens, use_cache=False).logits[0].float()
    difference = (ours - stock).abs()
    same = int((ours.argmax(-1) == stock.argmax(-1)).sum())
    return Agreement(len(stock), same, float(difference.mean()), float(difference.max()), float(stock.std()))
