"""Loads one set of weights both as an MRA model and as RoBERTa, which differ only in their attention."""

from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, MraForMaskedLM, RobertaConfig, RobertaForMaskedLM
from transformers.models.mra import modeling_mra

from ..integrations.mra.roberta import mra_arguments, roberta_arguments
from . import model as demo_model
from .mra_text import MASK, PASSAGE

BLOCK = 32
_MAX_TOKENS = 4096
_MASKED_SHARE = 0.15
_FIRST_BYTE = 4  # with random weights, bytes follow the tokens for start, padding, end and mask

# The default model's layers, but 4 of its 12.
_RANDOM_MODEL: dict[str, Any] = {
    "num_hidden_layers": 4,
    "vocab_size": _FIRST_BYTE + 256,
    "max_position_embeddings": 514,
}


@dataclass(frozen=True)
class Cloze:
    """One sequence with some tokens masked."""

    tokens: Tensor  # [1, length]
    hidden: Tensor  # the masked positions of the passage
    answers: Tensor  # the tokens that were there
    gap: int  # the position of the prompt's mask


@dataclass(frozen=True)
class Twins:
    mra: Any
    roberta: Any
    tokenizer: Any | None  # None with random weights, whose tokens mean nothing

    def cloze(self, prompt: str) -> Cloze:
        """The passage, cut or repeated so that with the prompt it fills the model's whole blocks."""
        length = min(self.mra.config.max_position_embeddings, _MAX_TOKENS) // BLOCK * BLOCK
        start, end, mask = self._special_tokens()
        before, after = prompt.split(MASK)
        # The mask stands for a word together with the space before it.
        head, tail = [end, end, *self._encode(before.rstrip(" "))], [mask, *self._encode(after), end]
        room = length - 1 - len(head) - len(tail)
        if room < length // 2:
            raise ValueError(
                f"expected a prompt of at most half the model's {length} tokens, got {length - room}; shorten --prompt"
            )
        passage = self._encode(PASSAGE)
        tokens = torch.tensor([start, *(passage * (room // len(passage) + 1))[:room], *head, *tail])
        hidden = 1 + torch.randperm(room, generator=torch.Generator().manual_seed(0))[: round(_MASKED_SHARE * room)]
        tokens, hidden = tokens.to(self.mra.device), hidden.to(self.mra.device)
        return Cloze(tokens.index_fill(0, hidden, mask)[None], hidden, tokens[hidden], length - len(tail))

    def decode(self, token: int) -> str:
        return str(token if self.tokenizer is None else self.tokenizer.decode([token])).strip()

    def _encode(self, text: str) -> list[int]:
        if self.tokenizer is None:
            return [_FIRST_BYTE + byte for byte in text.encode()]
        return list(self.tokenizer(text, add_special_tokens=False)["input_ids"])

    def _special_tokens(self) -> list[int]:
        if self.tokenizer is None:
            return [0, 2, 3]
        tokens = [self.tokenizer.cls_token_id, self.tokenizer.sep_token_id, self.tokenizer.mask_token_id]
        if None in tokens or not self._encode(PASSAGE):
            raise ValueError(
                "expected a tokenizer with a vocabulary and tokens for start, end and mask; "
                "check that its files are with the model"
            )
        return tokens


def load(name: str, device: torch.device, dtype: torch.dtype) -> Twins:
    def read(source: str, **options: Any) -> Twins:
        kind = AutoConfig.from_pretrained(source, **options).model_type
        if kind not in demo_model.MRA_TYPES:
            raise ValueError(f"expected an MRA or RoBERTa model, but {name} is a {kind}; leave out --model")
        tokenizer = AutoTokenizer.from_pretrained(source, **options)
        model = _build(MraForMaskedLM if kind == "mra" else RobertaForMaskedLM, source, dtype=dtype, **options)
        return _twins(model, tokenizer, device)

    return demo_model.find(name, read)


def random_model(device: torch.device, dtype: torch.dtype) -> Twins:
    torch.manual_seed(0)
    model: Any = RobertaForMaskedLM(RobertaConfig(**_RANDOM_MODEL))
    return _twins(model.eval().to(dtype), None, device)


def as_mra(roberta: Any, **settings: Any) -> Any:
    """`mra_from_roberta` for comparing with stock code: the model shares RoBERTa's weights, and is not switched."""
    return _build(MraForMaskedLM, None, **mra_arguments(roberta, settings))


def _as_roberta(mra: Any) -> Any:
    return _build(RobertaForMaskedLM, None, **roberta_arguments(mra))


def _twins(model: Any, tokenizer: Any | None, device: torch.device) -> Twins:
    mra, roberta = (model, _as_roberta(model)) if isinstance(model, MraForMaskedLM) else (as_mra(model), model)
    return Twins(mra.to(device), roberta.to(device), tokenizer)


def _build(kind: Any, source: str | None, **options: Any) -> Any:
    # On a GPU, transformers would fetch and run its own kernel, and the demo runs no remote code.
    with patch.object(modeling_mra, "load_cuda_kernels"):
        model, report = kind.from_pretrained(source, output_loading_info=True, **options)
    if missing := sorted(name for name in report["missing_keys"] if not name.endswith("position_ids")):
        raise ValueError(f"expected a masked language model, but the weights lack {missing[0]}; choose another")
    return model
