"""Moves weights between RoBERTa and MRA, which differ only in their attention."""

from typing import Any
from unittest.mock import patch

import torch
from transformers import MraConfig, MraForMaskedLM, RobertaConfig, RobertaForMaskedLM
from transformers.models.mra import modeling_mra

from .. import enable
from .adapter import skip_stock_kernel
from .masks import FIRST_POSITION

_POSITION_TABLE = "mra.embeddings.position_embeddings.weight"

# Prefixes in RoBERTa and in MRA. The first that fits is used.
_PREFIXES = (
    ("roberta.", "mra."),
    ("lm_head.dense.", "cls.predictions.transform.dense."),
    ("lm_head.layer_norm.", "cls.predictions.transform.LayerNorm."),
    ("lm_head.", "cls.predictions."),
)
_SHARED_SETTINGS = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "hidden_act"),
    *("type_vocab_size", "layer_norm_eps", "tie_word_embeddings"),
)
_LEAST_COUNTS = {
    "max_position_embeddings": 1,
    "block_per_row": 1,
    "initial_prior_first_n_blocks": 0,
    "initial_prior_diagonal_n_blocks": 0,
}
_FREE_SETTINGS = (*_LEAST_COUNTS, "approx_mode", "hidden_dropout_prob")


def mra_from_roberta(roberta: RobertaForMaskedLM, **settings: Any) -> MraForMaskedLM:
    """An MRA model on our kernel, with a copy of RoBERTa's weights, and its dtype, device and training mode.

    Args:
        roberta: the model to copy. It is left as it is.
        settings: `block_per_row`, `approx_mode`, the two `initial_prior_*` counts, `hidden_dropout_prob`, and
            `max_position_embeddings`, to which the table of positions is cut or repeated.
    """
    _check(settings)
    arguments = mra_arguments(roberta, settings)
    arguments["state_dict"] = {name: weight.to("cpu", copy=True) for name, weight in arguments["state_dict"].items()}
    with patch.object(modeling_mra, "load_cuda_kernels", skip_stock_kernel):
        model: Any = MraForMaskedLM.from_pretrained(None, **arguments)
    enable(model, kernels="mra")
    return model.to(roberta.device).train(roberta.training)


def mra_arguments(roberta: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """What `MraForMaskedLM.from_pretrained(None, ...)` needs to take RoBERTa's weights."""
    if not isinstance(roberta, RobertaForMaskedLM):
        raise TypeError(
            f"expected a RobertaForMaskedLM, got {type(roberta).__name__}; "
            "load it with RobertaForMaskedLM.from_pretrained, and merge any adapters"
        )
    if roberta.config.pad_token_id != FIRST_POSITION - 1 or roberta.config.is_decoder:
        raise ValueError("expected a RoBERTa encoder with pad_token_id 1, whose positions are MRA's; choose another")
    known = roberta.config.max_position_embeddings - FIRST_POSITION
    defaults = {"max_position_embeddings": known, "hidden_dropout_prob": roberta.config.hidden_dropout_prob}
    chosen: dict[str, Any] = _shared_settings(roberta) | defaults | settings
    config = MraConfig(**chosen)

    weights = {_renamed(name, 0): weight for name, weight in roberta.state_dict().items()}
    positions = torch.arange(config.max_position_embeddings)
    rows = torch.cat([torch.arange(FIRST_POSITION), positions % known + FIRST_POSITION])
    weights[_POSITION_TABLE] = weights[_POSITION_TABLE][rows]
    weights["mra.embeddings.position_ids"] = positions[None] + FIRST_POSITION
    return {"config": config, "state_dict": weights, "dtype": roberta.dtype}


def roberta_arguments(mra: MraForMaskedLM) -> dict[str, Any]:
    """What `RobertaForMaskedLM.from_pretrained(None, ...)` needs to take an MRA model's weights."""
    positions = mra.config.max_position_embeddings + FIRST_POSITION
    config = RobertaConfig(**_shared_settings(mra), max_position_embeddings=positions)
    weights = {_renamed(name, 1): weight for name, weight in mra.state_dict().items()}
    return {"config": config, "state_dict": weights, "dtype": mra.dtype}


def _check(settings: dict[str, Any]) -> None:
    """A config takes any name and any count, so a mistake would show late or never."""
    for name, value in settings.items():
        if name not in _FREE_SETTINGS:
            raise TypeError(f"expected settings among {list(_FREE_SETTINGS)}, got {name!r}; leave it out")
        if name in _LEAST_COUNTS and (type(value) is not int or value < _LEAST_COUNTS[name]):
            raise ValueError(f"expected {name} to be an int of at least {_LEAST_COUNTS[name]}, got {value!r}")
        if name == "approx_mode" and value not in ("full", "sparse"):
            raise ValueError(f'expected approx_mode to be "full" or "sparse", got {value!r}')


def _shared_settings(model: Any) -> dict[str, Any]:
    return {name: getattr(model.config, name) for name in _SHARED_SETTINGS}


def _renamed(name: str, side: int) -> str:
    pair = next(pair for pair in _PREFIXES if name.startswith(pair[side]))
    return pair[1 - side] + name.removeprefix(pair[side])
