"""Finds and loads the demo's model. A fault of the user's is a `ValueError` that says what to do."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from rich.console import Console
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GraniteMoeConfig

from ..bench.pretrained import HubUnreachable, check_generates, find, load_causal_model
from ..integrations.experts_name import switchable_configs
from .report import plain

MRA_TYPES = ("mra", "roberta")

_T = TypeVar("_T")
_MAX_TOKENS = 4096  # the comparison holds two sets of logits for every position

# The default model's layers, but 4 of its 24, with a token for each byte.
_RANDOM_MODEL: dict[str, Any] = {
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "attention_multiplier": 1 / 64,
    "max_position_embeddings": _MAX_TOKENS,
    "vocab_size": 256,
    "eos_token_id": None,
}


@dataclass(frozen=True)
class LanguageModel:
    model: Any
    tokenizer: Any | None  # None with random weights, whose tokens mean nothing

    def encode(self, prompt: str, new_tokens: int) -> Tensor:
        if self.tokenizer is None:
            tokens = list(prompt.encode())
        elif self.tokenizer.chat_template:
            chat = [{"role": "user", "content": prompt}]
            tokens = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
        else:
            tokens = self.tokenizer(prompt)["input_ids"]
        if not tokens:
            raise ValueError("the tokenizer made no tokens of the prompt; check that its files are with the model")
        context = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        most = min(_MAX_TOKENS, context or _MAX_TOKENS)
        if len(tokens) + new_tokens > most:
            raise ValueError(
                f"expected at most {most} tokens in all, got {len(tokens)} in the prompt and {new_tokens} new ones; "
                "shorten --prompt or lower --max-new-tokens"
            )
        return torch.tensor([tokens], device=self.model.device)

    def decode(self, tokens: list[int]) -> str:
        if self.tokenizer is None:
            return " ".join(map(str, tokens))
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))


def load(name: str, device: torch.device, dtype: torch.dtype) -> LanguageModel:
    def read(source: str, **options: Any) -> LanguageModel:
        model = load_causal_model(source, dtype, **options)
        return LanguageModel(model.to(device), AutoTokenizer.from_pretrained(source, **options))

    return find(name, read)


def load_moe(name: str, device: torch.device, dtype: torch.dtype) -> LanguageModel:
    _check_experts(name, find(name, AutoConfig.from_pretrained))
    found = load(name, device, dtype)
    if not switchable_configs(found.model.modules()):
        raise ValueError(f"expected a model with floating-point experts, but those of {name} are quantised")
    return found


def load_or_make(
    real: Callable[[str, torch.device, torch.dtype], _T],
    random: Callable[[torch.device, torch.dtype], _T],
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    log: Console,
) -> _T:
    """The real model, or a random one if the Hub is needed and can't be reached."""
    log.print(plain(f"Loading {name}"), style="dim")
    try:
        return real(name, device, dtype)
    except HubUnreachable as reason:
        log.print(plain(f"{name} is not cached, and {reason}. Using a random-weight model."), style="yellow")
        return random(device, dtype)


def has_mra_weights(name: str) -> bool:
    """Whether the model is MRA or RoBERTa. If its config is out of reach, its name decides."""
    try:
        return find(name, AutoConfig.from_pretrained).model_type in MRA_TYPES
    except HubUnreachable:
        return any(word in MRA_TYPES for word in re.split("[^a-z]", name.lower()))


def random_model(device: torch.device, dtype: torch.dtype) -> LanguageModel:
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(GraniteMoeConfig(**_RANDOM_MODEL), dtype=dtype)
    return LanguageModel(model.eval(), None)


def _check_experts(name: str, config: Any) -> None:
    """Build the model without weights, so that a useless one is refused before they are downloaded."""
    check_generates(name, config)
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    if not switchable_configs(skeleton.modules()):
        raise ValueError(
            f"expected a mixture-of-experts model, but {name} ({config.model_type}) has no layer that uses "
            "transformers' experts interface; leave out `moe`, or choose a family such as Qwen3-MoE or OLMoE"
        )
