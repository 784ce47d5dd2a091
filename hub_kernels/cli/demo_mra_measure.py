"""Measures a masked language model on each kind of attention."""

import statistics
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from transformers.models.mra import modeling_mra

from .. import get_kernel
from .demo_measure import now, our_kernels
from .demo_mra_model import Cloze, Twins

_TIMED_RUNS = 3


@dataclass(frozen=True)
class Score:
    """`seconds` is the median time of the encoder. A model that raised has only an `error`."""

    fill: str | None = None
    probability: float | None = None
    loss: float | None = None
    accuracy: float | None = None
    seconds: float | None = None
    error: str | None = None


def scores(twins: Twins, cloze: Cloze) -> Iterator[tuple[str, Score]]:
    for name, kernel in (("stock", None), ("stock_on_our_ops", get_kernel("mra", device=cloze.tokens.device))):
        try:
            score = _score(twins, twins.mra, cloze, patch.object(modeling_mra, "mra_cuda_kernel", kernel))
        except RuntimeError as error:  # as in 16 bits
            score = Score(error=str(error))
        yield name, score
    yield "ours", _score(twins, twins.mra, cloze, our_kernels(twins.mra))
    yield "exact", _score(twins, twins.roberta, cloze, nullcontext())


@torch.no_grad()
def _score(twins: Twins, model: Any, cloze: Cloze, attention: AbstractContextManager[Any]) -> Score:
    device, mask, seconds = cloze.tokens.device, torch.ones_like(cloze.tokens), []
    with attention:
        for _ in range(1 + _TIMED_RUNS):
            start = now(device)
            states = model.base_model(cloze.tokens, mask)[0][0]
            seconds.append(now(device) - start)
    head = model.cls if model is twins.mra else model.lm_head
    logits = head(states[cloze.hidden]).float()
    probability, fill = head(states[cloze.gap]).float().softmax(-1).max(-1)
    return Score(
        fill=twins.decode(int(fill)),
        probability=float(probability),
        loss=float(F.cross_entropy(logits, cloze.answers)),
        accuracy=float((logits.argmax(-1) == cloze.answers).float().mean()),
        seconds=statistics.median(seconds[1:]),
    )
