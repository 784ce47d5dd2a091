"""The task of a masked language model: to fill in masks, with each kind of attention."""

import statistics
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from rich.table import Column, Table
from rich.text import Text
from torch import Tensor
from transformers.models.mra import modeling_mra

from ..bench.model.jobs import OURS, STOCK
from ..bench.sides import running
from ..bench.timing import now
from ..loader import get_kernel
from .mra_model import BLOCK, Twins
from .mra_text import MASK
from .report import plain
from .task import Sides

_FIVE_OPS, _EXACT = "stock_on_our_ops", "exact"
_LABELS = {STOCK: "stock MRA", _FIVE_OPS: "stock MRA on our five ops", OURS: "hub-kernels", _EXACT: "exact (RoBERTa)"}


@dataclass(frozen=True)
class Score:
    """`seconds` is the median time of the encoder. A model that raised has only an `error`."""

    fill: str | None = None
    probability: float | None = None
    loss: float | None = None
    accuracy: float | None = None
    seconds: float | None = None
    error: str | None = None


class FillMasks:
    def __init__(self, twins: Twins, prompt: str) -> None:
        self.model, self.has_random_weights = twins.mra, twins.tokenizer is None
        self._twins, self._cloze = twins, twins.cloze(prompt)
        self._failed: set[str] = set()
        stock_kernel = partial(patch.object, modeling_mra, "mra_cuda_kernel")
        self.sides: Sides = {
            STOCK: partial(stock_kernel, None),
            _FIVE_OPS: partial(stock_kernel, get_kernel("mra", device=self.model.device)),
            OURS: partial(running, self.model, OURS),
            _EXACT: nullcontext,
        }

    @torch.no_grad()
    def trial(self, side: str) -> Score:
        try:
            states = self._encode(side)
        except RuntimeError as error:
            if side not in (STOCK, _FIVE_OPS):  # which fail in 16 bits, for one
                raise
            self._failed.add(side)
            return Score(error=str(error))
        head, cloze = self._twins.roberta.lm_head if side == _EXACT else self.model.cls, self._cloze
        logits = head(states[cloze.hidden]).float()
        probability, fill = head(states[cloze.gap]).float().softmax(-1).max(-1)
        return Score(
            fill=self._twins.decode(int(fill)),
            probability=float(probability),
            loss=float(F.cross_entropy(logits, cloze.answers)),
            accuracy=float((logits.argmax(-1) == cloze.answers).float().mean()),
        )

    @torch.no_grad()
    def time(self, side: str) -> float:
        start = now(self.model.device)
        if side not in self._failed:
            self._encode(side)
        return now(self.model.device) - start

    def results(self, trials: dict[str, Score], times: dict[str, list[float]]) -> dict[str, Any]:
        blocks = (self._cloze.tokens.numel() // BLOCK) ** 2
        return {
            "tokens": self._cloze.tokens.numel(),
            "masked_tokens": self._cloze.hidden.numel(),
            "blocks": blocks,
            "exact_blocks": min(blocks, self.model.mra.encoder.layer[0].attention.self.num_block),
        } | {
            side: asdict(score if side in self._failed else replace(score, seconds=statistics.median(times[side])))
            for side, score in trials.items()
        }

    def present(self, results: dict[str, Any]) -> tuple[Table, list[str]]:
        figures = (Column(title, justify="right") for title in ("Loss", "Right", "Encoder"))
        table = Table(Column("Attention", style="bold"), Column(f"{MASK} is", overflow="fold"), *figures)
        notes = [
            f"The prompt ends a text of {results['tokens']} tokens. Loss and Right are for {results['masked_tokens']} "
            f"more that were masked in it. Each MRA head computes {results['exact_blocks']} of its {results['blocks']} "
            "blocks exactly. Attention's share of the time grows with the length.",
            "Stock attention returns zeros without transformers' own kernel, which is for CUDA only and which the demo "
            "doesn't fetch.",
        ]
        for side, label in _LABELS.items():
            score = results[side]
            if score["error"] is None:
                fill = Text(plain(f"{score['fill']} ({score['probability']:.0%})"))
                cells = f"{score['loss']:.2f}", f"{score['accuracy']:.0%}", f"{score['seconds'] * 1e3:,.1f} ms"
                table.add_row(label, fill, *cells)
            else:
                table.add_row(label, "(fails)")
                notes.append(plain(f"{label} fails: {score['error']}"))
        return table, notes

    def _encode(self, side: str) -> Tensor:
        model, tokens = self._twins.roberta if side == _EXACT else self.model, self._cloze.tokens
        states: Tensor = model.base_model(tokens, torch.ones_like(tokens))[0][0]
        return states
