"""Moves weights between MRA and RoBERTa, XLM-R or BERT, which differ from it only in their attention."""

from collections.abc import Callable
from copy import copy
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor
from transformers import MraConfig, MraForMaskedLM, RobertaConfig
from transformers.activations import ACT2CLS, ACT2FN
from transformers.models.mra import modeling_mra

from .. import enable
from .._hooks import wrap
from .adapter import skip_stock_kernel
from .masks import FIRST_POSITION

_FAMILIES = {"roberta": "Roberta", "xlm-roberta": "XLMRoberta", "bert": "Bert"}
_HEADS = ("ForMaskedLM", "ForSequenceClassification", "ForTokenClassification")
# Ends a classifier's `hidden_act`. Stock transformers knows no such name, so it refuses what it would compute wrongly.
WITH_TANH = ", with a tanh in the classifier: call hub_kernels.enable() before loading"
_POSITION_TABLE = "mra.embeddings.position_embeddings.weight"

# Prefixes in the other model and in MRA. The first that fits is used, and any other name stays.
_PREFIXES = (
    ("roberta.", "mra."),
    ("lm_head.dense.", "cls.predictions.transform.dense."),
    ("lm_head.layer_norm.", "cls.predictions.transform.LayerNorm."),
    ("lm_head.", "cls.predictions."),
    ("bert.pooler.dense.", "classifier.dense."),
    ("bert.", "mra."),
)
_SHARED_SETTINGS = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "hidden_act"),
    *("type_vocab_size", "layer_norm_eps", "tie_word_embeddings"),
)
_KEPT_SETTINGS = ("hidden_dropout_prob", "pad_token_id", "bos_token_id", "eos_token_id")
_LEAST_COUNTS = {
    "max_position_embeddings": 1,
    "block_per_row": 1,
    "initial_prior_first_n_blocks": 0,
    "initial_prior_diagonal_n_blocks": 0,
}
_FREE_SETTINGS = (*_LEAST_COUNTS, "approx_mode", "hidden_dropout_prob")


def mra_from_roberta(roberta: Any, **settings: Any) -> Any:
    """An MRA model on our kernel, with the same head, a copy of the weights, and their dtype, device and training mode.

    Args:
        roberta: a RoBERTa, XLM-R or BERT model for masked tokens, or for classifying texts or tokens. It is left as
            it is.
        settings: `block_per_row`, `approx_mode`, the two `initial_prior_*` counts, `hidden_dropout_prob`, and
            `max_position_embeddings`, to which the table of positions is cut or repeated.
    """
    _check(settings)
    arguments = mra_arguments(roberta, settings)
    arguments["state_dict"] = {name: weight.to("cpu", copy=True) for name, weight in arguments["state_dict"].items()}
    with patch.object(modeling_mra, "load_cuda_kernels", skip_stock_kernel):
        model = getattr(modeling_mra, f"Mra{_head_of(roberta)}").from_pretrained(None, **arguments)
    enable(model, kernels="mra")
    return model.to(roberta.device).train(roberta.training)


def mra_arguments(roberta: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """What `from_pretrained(None, ...)` of the MRA class with the same head needs to take the weights."""
    head, source = _head_of(roberta), roberta.config
    is_bert = source.model_type == "bert"
    if source.is_decoder or not (is_bert or source.pad_token_id == FIRST_POSITION - 1):
        raise ValueError("expected an encoder, which for RoBERTa and XLM-R has pad_token_id 1; choose another")
    first = 0 if is_bert else FIRST_POSITION
    known = source.max_position_embeddings - first
    chosen = _shared_settings(roberta) | {name: getattr(source, name) for name in _KEPT_SETTINGS}
    if head != "ForMaskedLM":
        chosen |= {name: copy(getattr(source, name)) for name in ("id2label", "label2id", "problem_type")}
    if head == "ForSequenceClassification":
        chosen["hidden_act"] += WITH_TANH
    config = MraConfig(**chosen | {"max_position_embeddings": known} | settings)

    weights = {_renamed(name, 0): weight for name, weight in roberta.state_dict().items()}
    if is_bert and head == "ForSequenceClassification":
        weights |= {f"classifier.out_proj.{name}": weights.pop(f"classifier.{name}") for name in ("weight", "bias")}
    positions = torch.arange(config.max_position_embeddings)
    rows = torch.cat([torch.arange(FIRST_POSITION), positions % known + first])
    weights[_POSITION_TABLE] = weights[_POSITION_TABLE][rows]
    weights["mra.embeddings.position_ids"] = positions[None] + FIRST_POSITION
    return {"config": config, "state_dict": weights, "dtype": roberta.dtype}


def roberta_arguments(mra: MraForMaskedLM) -> dict[str, Any]:
    """What `RobertaForMaskedLM.from_pretrained(None, ...)` needs to take an MRA model's weights."""
    positions = mra.config.max_position_embeddings + FIRST_POSITION
    config = RobertaConfig(**_shared_settings(mra), max_position_embeddings=positions)
    weights = {_renamed(name, 1): weight for name, weight in mra.state_dict().items()}
    return {"config": config, "state_dict": weights, "dtype": mra.dtype}


def _classify(stock: Callable[..., Tensor], head: Any, features: Tensor, **kwargs: Any) -> Tensor:
    """The classifiers of RoBERTa and BERT have a tanh where MRA's has `hidden_act`, which no weights can undo."""
    if not str(head.config.hidden_act).endswith(WITH_TANH):
        return stock(head, features, **kwargs)
    return head.out_proj(head.dropout(head.dense(head.dropout(features[:, 0])).tanh()))


def _activation_before_tanh(table: Any, name: Any) -> Any:
    return ACT2CLS[name.removesuffix(WITH_TANH) if isinstance(name, str) else name]


wrap(modeling_mra.MraClassificationHead, "forward", _classify)
type(ACT2FN).__missing__ = _activation_before_tanh  # type: ignore[attr-defined]


def _head_of(model: Any) -> str:
    family = _FAMILIES.get(getattr(getattr(model, "config", None), "model_type", ""))
    for head in _HEADS if family else ():
        if isinstance(model, getattr(transformers, f"{family}{head}")):
            return head
    raise TypeError(
        f"expected a RoBERTa, XLM-R or BERT model with a head, got {type(model).__name__}; load it with "
        "AutoModelForMaskedLM, AutoModelForSequenceClassification or AutoModelForTokenClassification, "
        "and merge any adapters"
    )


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
    pair = next((pair for pair in _PREFIXES if name.startswith(pair[side])), ("", ""))
    return pair[1 - side] + name.removeprefix(pair[side])
