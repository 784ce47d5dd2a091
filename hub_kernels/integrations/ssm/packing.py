"""Reads the boundaries of packed sequences from the keywords that transformers hands to a mixer."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

KEYWORDS = ("seq_idx", "cu_seq_lens_q", "cu_seqlens")


class WithPacking:
    """Stands in for a `Mamba2ForCausalLM`, which in older releases doesn't hand these keywords to its backbone."""

    def __init__(self, model: Any, keywords: dict[str, Any]) -> None:
        self._model = model
        self.backbone = partial(model.backbone, **{name: keywords[name] for name in KEYWORDS if name in keywords})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def boundaries_of(hidden: Tensor, keywords: dict[str, Any]) -> Tensor | None:
    """`cu_seqlens` for each row of hidden [B, T, width], or None if it isn't packed. No value is read on the host."""
    batch, length, _ = hidden.shape
    if length <= 1:
        return None
    if keywords.get("seq_idx") is not None:
        return _from_numbers(keywords["seq_idx"], hidden)
    for name in KEYWORDS[1:]:
        if (bounds := keywords.get(name)) is not None:
            if not isinstance(bounds, Tensor) or bounds.dim() != 1:
                raise ValueError(f"expected {name} as a tensor [sequences + 1], got {_describe(bounds)}")
            # As for attention, they count through the rows one after the other.
            starts = torch.arange(batch, device=hidden.device)[:, None] * length
            return (bounds.to(hidden.device) - starts).clamp(0, length)
    return None


def _from_numbers(seq_idx: Tensor, hidden: Tensor) -> Tensor:
    """A sequence is a run of one number. There is room for one a token, and spare boundaries repeat the last."""
    batch, length, _ = hidden.shape
    if not isinstance(seq_idx, Tensor) or seq_idx.shape != (batch, length):
        raise ValueError(
            f"expected seq_idx of shape [{batch}, {length}] like the input, got {_describe(seq_idx)}; "
            "give each token the number of its sequence"
        )
    seq_idx = seq_idx.to(hidden.device)
    runs = F.pad(seq_idx[:, 1:] != seq_idx[:, :-1], (1, 0)).cumsum(1)
    return torch.searchsorted(runs, torch.arange(length + 1, device=hidden.device).repeat(batch, 1))


def _describe(value: object) -> str:
    return str(list(value.shape)) if isinstance(value, Tensor) else type(value).__name__
