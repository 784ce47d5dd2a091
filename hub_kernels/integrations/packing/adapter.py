"""Recognises a decoder's stack of layers, reads the marks of packing at its entrance, and tells its layers.

Our recurrent layers get the keyword `BOUNDARIES`. Stock layers get a narrower mask, or the keywords that they read.
If neither would keep the sequences apart, each gets a row of its own.
"""

import inspect
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
from transformers.utils.generic import is_flash_attention_requested

from ...packing import MARKS, Packing, find_packing, may_have, per_token
from .. import ended_rows
from ..compat import CACHE_KEYWORDS
from ..forwards import stock_forward
from ..plans import Forward, Plan, plan_of
from . import attention, heads, keywords, rows

# `Packing.boundaries()`, or None for one sequence a row.
BOUNDARIES = "sequence_boundaries"
_CAUSAL_MASKS = ("create_causal_mask", "create_sliding_window_causal_mask", "create_chunked_causal_mask")
_CACHES = (*CACHE_KEYWORDS, "state")  # RWKV's is a list of tensors.
_MASKED_LAYERS = frozenset({"full_attention", "sliding_attention", "chunked_attention"})
_INDEXED_LAYERS = frozenset({"indexed_attention", "compressed_sparse_attention", "heavily_compressed_attention"})
# Recurrent models whose config need not list the kinds of their layers.
_RECURRENT_TYPES = ("mamba", "falcon_mamba", "recurrent_gemma", "rwkv", "xlstm")


class _Decoder(NamedTuple):
    parameters: tuple[str, ...]
    attends: bool  # through causal masks
    indexes: bool  # its attention picks keys by an index
    recurs: bool  # on our kernels
    needs_rows: bool  # it has stock layers of another kind
    scans: tuple[str, ...]  # which of `keywords.SCANS` those layers call


def recognise(module: nn.Module) -> Plan | None:
    if not isinstance(module, PreTrainedModel) or getattr(module.config, "is_encoder_decoder", False):
        return None
    children = list(module.children())
    if any(isinstance(child, PreTrainedModel) for child in children):
        return heads.recognise(module)
    if not any(isinstance(child, nn.ModuleList | nn.ModuleDict) for child in children):
        return None
    layers = frozenset(getattr(module.config, "layer_types", None) or ())
    kind: type = type(module)
    return _plan_for(kind, module.config.model_type, layers, _restarts(module))


def _restarts(decoder: nn.Module) -> bool:
    """Whether it has recurrent layers, and all keep sequences apart. Each has a convolution, which gives it away."""
    layers = [layer for layer in decoder.modules() if any(isinstance(child, nn.Conv1d) for child in layer.children())]
    return bool(layers) and all((plan := plan_of(layer)) is not None and plan.restarts for layer in layers)


def boundaries_for(hidden: Tensor, mask: Tensor | None, given: dict[str, Any]) -> Tensor | None:
    """For a recurrent layer: what its model has found, or what its own keywords say if it is called alone."""
    if BOUNDARIES in given:
        return None if given[BOUNDARIES] is None else given[BOUNDARIES].to(hidden.device)
    marks = _marks(given, hidden)
    packing = find_packing(marks, hidden, _tokens(mask, hidden)) if marks else None
    return None if packing is None else packing.boundaries()


@cache
def _plan_for(kind: type, model_type: str, layers: frozenset[str], recurs: bool) -> Plan | None:
    forward = stock_forward(kind)
    parameters = inspect.signature(forward).parameters.values()
    names = tuple(one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD)[1:]
    imported = inspect.unwrap(forward).__globals__  # The masks that a model makes tell its kinds of layers.
    attends, indexes = any(name in imported for name in _CAUSAL_MASKS), "create_compression_mask" in imported
    others = layers - _MASKED_LAYERS - (_INDEXED_LAYERS if indexes else frozenset())
    has_others = bool(others) if layers else "create_recurrent_attention_mask" in imported
    needs_rows = not recurs and (has_others or model_type in _RECURRENT_TYPES)
    takes_keywords = any(one.kind is one.VAR_KEYWORD for one in parameters)
    if not (takes_keywords and (attends or indexes or recurs or needs_rows) and any(name in names for name in _CACHES)):
        return None
    attention.hook_masks()
    scans = tuple(name for name in keywords.SCANS if name in imported)
    return Plan("", partial(_decode, _Decoder(names, attends, indexes, recurs, needs_rows, scans)))


def _decode(decoder: _Decoder, model: Any, stock: Forward, /, *args: Any, **kwargs: Any) -> Any:
    given = {name: args[index] for index, name in enumerate(decoder.parameters[: len(args)])} | kwargs
    inputs, caches = _inputs(given), [given[name] for name in _CACHES if given.get(name) is not None]
    if caches and inputs is not None and (decoder.recurs or decoder.needs_rows):
        ended_rows.settle(caches[0], given.get("attention_mask"), inputs)
    # Continuous batching has a cache of another kind, and keeps its requests apart by itself.
    is_usual = len(given) == len(args) + len(kwargs) and all(isinstance(one, Cache | list) for one in caches)
    if inputs is None or inputs.shape[1] <= 1 or not is_usual or not (marks := _marks(given, inputs)):
        return stock(model, *args, **kwargs)

    mask, past = given.get("attention_mask"), caches[0] if caches else None
    tokens = _tokens(mask, inputs)
    if mask is not None and tokens is None and past is not None:
        # `generate` has made the layers' masks, so nothing tells which positions are those of padding.
        marks.pop("position_ids", None)
    is_flash = decoder.attends and is_flash_attention_requested(model.config)
    if _runs_in_rows(decoder, model.config, given, inputs):
        packing = find_packing(marks, inputs, tokens)
        if packing is None or not may_have(packing.starts):
            return stock(model, *args, **kwargs)
        return rows.call_with_rows(packing, stock, model, given, past)
    if is_flash and not keywords.suit_flash(given):
        return stock(model, **_for_flash(decoder, given, marks, inputs, tokens, past))
    masks = decoder.attends and not is_flash and attention.takes_masks(model.config)
    if not (masks or decoder.indexes or decoder.recurs):
        return stock(model, *args, **kwargs)

    packing = find_packing(marks, inputs, tokens)
    if (decoder.attends or decoder.indexes) and packing is not None and not may_have(packing.starts):
        packing = None  # Attention is much faster without a mask.
    given |= _for_layers(decoder, packing, given, past)
    if packing is None or not masks:
        return stock(model, **given)
    return attention.call_with_masks(packing, stock, model, given)


def _runs_in_rows(decoder: _Decoder, config: Any, given: dict[str, Any], inputs: Tensor) -> bool:
    if decoder.attends and not attention.takes_masks(config) and not is_flash_attention_requested(config):
        return False
    if decoder.needs_rows:
        return not keywords.suit_packages(decoder.scans, given, inputs)
    return decoder.indexes and len(inputs) > 1


@torch.compiler.disable
def _for_flash(
    decoder: _Decoder, given: dict[str, Any], marks: dict[str, Any], inputs: Tensor, tokens: Tensor | None, past: Any
) -> dict[str, Any]:
    """Flash attention needs the number of sequences, so a graph ends here."""
    packing = find_packing(marks, inputs, tokens)
    if packing is None or not may_have(packing.starts):
        return given | _for_layers(decoder, None, given, past)
    return given | _for_layers(decoder, packing.without_mask(), given, past) | keywords.for_flash(packing, past)


def _for_layers(decoder: _Decoder, packing: Packing | None, given: dict[str, Any], past: Any) -> dict[str, Any]:
    if packing is None:
        return {BOUNDARIES: None, "seq_idx": None} if decoder.recurs else {}
    # Some decoder layers pass on no keyword but the second.
    added = {BOUNDARIES: packing.boundaries(), "seq_idx": packing.numbers()} if decoder.recurs else {}
    if decoder.indexes:
        added |= keywords.for_indexed_attention(packing, past, given)
    if "position_ids" in decoder.parameters and given.get("position_ids") is None:
        seen = 0 if past is None else past.get_seq_length()
        added["position_ids"] = packing.positions() + seen * (packing.numbers() == 0)
    return added


def _inputs(given: dict[str, Any]) -> Tensor | None:
    for name, axes in (("input_ids", 2), ("inputs_embeds", 3)):
        if isinstance(inputs := given.get(name), Tensor) and inputs.dim() == axes:
            return inputs
    return None


def _marks(given: dict[str, Any], inputs: Tensor) -> dict[str, Any]:
    """Positions have many forms, of which only one value for each token is a mark."""
    marks = {name: given[name] for name in MARKS if given.get(name) is not None}
    positions = marks.pop("position_ids", None)
    if isinstance(positions, Tensor):
        if positions.dim() == 3 and positions.shape[0] == 4:  # the text's, then an image's time, height and width
            positions = positions[0]
        positions = positions[None] if positions.dim() == 1 else positions
        if _fits(positions, inputs) and positions.shape[1] == inputs.shape[1]:
            marks["position_ids"] = positions
    return marks


def _tokens(mask: Any, inputs: Tensor) -> Tensor | None:
    return per_token("attention_mask", mask, inputs, with_past=True) != 0 if _fits(mask, inputs) else None


def _fits(values: Any, inputs: Tensor) -> bool:
    if not isinstance(values, Tensor) or values.dim() != 2:
        return False
    return values.shape[0] in (1, inputs.shape[0]) and values.shape[1] >= inputs.shape[1]
