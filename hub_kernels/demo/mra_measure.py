"""Measures a masked language model on each kind of attention."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import product
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.mra import modeling_mra

from .. import get_kernel
from .measure import now, our_kernels
from .mra_model import Cloze, Twins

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


@torch.no_grad()
def scores(twins: Twins, cloze: Cloze) -> dict[str, Score]:
    device, mask = cloze.tokens.device, torch.ones_like(cloze.tokens)
    sides: dict[str, tuple[Any, Callable[[], AbstractContextManager[Any]]]] = {
        "stock": (twins.mra, partial(_stock_kernel, None)),
        "stock_on_our_ops": (twins.mra, partial(_stock_kernel, get_kernel("mra", device=device))),
        "ours": (twins.mra, partial(our_kernels, twins.mra)),
        "exact": (twins.roberta, nullcontext),
    }
    found, seconds = {}, defaultdict(list)
    # They take turns, so that none has the machine's cold start to itself.
    for _, (side, (model, attention)) in product(range(1 + _TIMED_RUNS), sides.items()):
        try:
            with attention():
                start = now(device)
                states = model.base_model(cloze.tokens, mask)[0][0]
                seconds[side].append(now(device) - start)
        except RuntimeError as error:
            if not side.startswith("stock"):  # which fails in 16 bits, for one
                raise
            found[side] = Score(error=str(error))
        else:
            if len(seconds[side]) > _TIMED_RUNS:
                found[side] = _score(twins, model, cloze, states, statistics.median(seconds[side][1:]))
    return found


def _stock_kernel(kernel: ModuleType | None) -> AbstractContextManager[Any]:
    return patch.object(modeling_mra, "mra_cuda_kernel", kernel)


def _score(twins: Twins, model: Any, cloze: Cloze, states: Tensor, seconds: float) -> Score:
    head = model.cls if model is twins.mra else model.lm_head
    logits = head(states[cloze.hidden]).float()
    probability, fill = head(states[cloze.gap]).float().softmax(-1).max(-1)
    return Score(
        fill=twins.decode(int(fill)),
        probability=float(probability),
        loss=float(F.cross_entropy(logits, cloze.answers)),
        accuracy=float((logits.argmax(-1) == cloze.answers).float().mean()),
        seconds=seconds,
    )
