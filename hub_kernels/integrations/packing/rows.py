"""Runs a packed batch with one sequence a row, for layers that can't be told where a sequence starts.

It is one call however many sequences there are, so the ranks of a sharded model stay in step.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...packing import MARKS, Packing, is_readable, require
from ..plans import Forward
from .keywords import FLASH

_LAYERS = "for layers that take no marks of packing"


def call_with_rows(packing: Packing, stock: Forward, model: Any, given: dict[str, Any], past: Any) -> Any:
    if not is_readable(packing.starts):
        require(~packing.starts, f"expected one sequence a row in a graph {_LAYERS}, got packed ones; pad the batch")
        return stock(model, **given)
    _check(packing, model, given, past)

    tokens = torch.ones_like(packing.starts) if packing.tokens is None else packing.tokens
    counts = packing.starts.sum(1) + 1
    row, column = packing.numbers() + (counts.cumsum(0) - counts)[:, None], packing.positions()
    sources = torch.full((int(counts.sum()), int(column.max()) + 1), -1, device=tokens.device)
    sources[row[tokens], column[tokens]] = tokens.flatten().nonzero()[:, 0]

    spread = partial(_moved, tokens.shape, sources)
    unpacked = {name: value for name, value in given.items() if name not in (*MARKS, *FLASH)}
    unpacked = tree_map_only(Tensor, spread, unpacked) | {"attention_mask": (sources >= 0).long(), "use_cache": False}
    if given.get("position_ids") is not None:
        positions = given["position_ids"]
        positions = positions.expand(*positions.shape[:-2], *tokens.shape)
        unpacked["position_ids"] = positions.flatten(-2)[..., sources.to(positions.device)]
    places = row * sources.shape[1] + column
    return tree_map_only(Tensor, partial(_moved_back, sources.shape, places), stock(model, **unpacked))


def _check(packing: Packing, model: Any, given: dict[str, Any], past: Any) -> None:
    """These have a row for each of the batch's rows, and none for a sequence."""
    if past is not None:
        got = "a cache"
    elif given.get("attention_mask") is not None and packing.tokens is None:
        got = "an attention_mask that is not [batch, length]"
    elif given.get("output_attentions", model.config.output_attentions):
        got = "output_attentions=True"
    else:
        return
    raise ValueError(f"expected packed sequences by themselves {_LAYERS}, got {got} too; pass one sequence a row")


def _moved(shape: torch.Size, places: Tensor, values: Tensor) -> Tensor:
    """Values of each token, [*shape, ...], taken from these places. Any other tensor stays."""
    return values.flatten(0, 1)[places.to(values.device)] if values.shape[:2] == shape else values


def _moved_back(shape: torch.Size, places: Tensor, values: Tensor) -> Tensor:
    if values.dim() == 2 and len(values) == shape.numel():  # a router's logits
        return values[places.flatten().to(values.device)]
    return _moved(shape, places, values)
