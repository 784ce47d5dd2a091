"""Keeps stock attention inside each packed sequence.

transformers does so only for `position_ids`, with neither a cache nor a mask of padding. But each mask, whatever its
kind, comes from a function in `AttentionMaskInterface`. We wrap those, and narrow what they are asked for.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from transformers import AttentionMaskInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, and_masks, flash_attention_mask

from ...packing import Packing
from ..during import DuringCall
from ..plans import Forward

_running: DuringCall[tuple[Any, Packing]] = DuringCall()  # the config and the packing


def hook_masks() -> None:
    """The hooks stay, and do nothing outside `call_with_masks`."""
    for name, make in list(AttentionMaskInterface._global_mapping.items()):
        if make is not flash_attention_mask and not hasattr(make, "keeps_sequences_apart"):
            AttentionMaskInterface.register(name, _narrowing(make))


def hook_under_narrowing(name: str, stock: Forward, hook: Forward) -> None:
    """Give the narrowed requests to `hook` in place of `stock`, unless a program has registered another function."""
    hook_masks()
    if getattr(AttentionMaskInterface._global_mapping[name], "__wrapped__", None) is stock:
        AttentionMaskInterface.register(name, _narrowing(hook))


def takes_masks(config: Any) -> bool:
    """An engine such as vLLM brings attention that has no mask, and knows its sequences."""
    return config._attn_implementation in ALL_MASK_ATTENTION_FUNCTIONS._global_mapping


def call_with_masks(packing: Packing, stock: Forward, model: Any, keywords: dict[str, Any]) -> Any:
    if not is_dynamo_compiling():
        hook_masks()  # An implementation may have been registered since.
    return _running.call((model.config, packing), stock, model, **keywords)


def _narrowing(make: Any) -> Callable[..., Any]:
    @wraps(make)
    def make_mask(*args: Any, **kwargs: Any) -> Any:
        if (entry := _running.get()) is not None:
            kwargs = _narrowed(kwargs, *entry)
        return make(*args, **kwargs)

    make_mask.keeps_sequences_apart = True  # type: ignore[attr-defined]
    return make_mask


def _narrowed(request: dict[str, Any], config: Any, packing: Packing) -> dict[str, Any]:
    is_bidirectional = "allow_is_bidirectional_skip" in request
    is_cross_attention = is_bidirectional and getattr(config, "is_causal", True)
    if is_cross_attention or (request.get("batch_size"), request.get("q_length")) != tuple(packing.starts.shape):
        return request

    device, last = request["device"], request["q_length"] - 1
    offset = request["q_offset"] + 0  # A static cache changes its own in place.
    numbers, rule = packing.numbers().to(device), request["mask_function"]

    def at(values: Tensor, row: Tensor, index: Tensor) -> Tensor:
        return values[row, (index - offset).clamp(0, last)]  # What a cache holds belongs to the first sequence.

    def same_sequence(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return at(numbers, row, query) == at(numbers, row, key)

    size = request.get("local_size")
    if size is not None and size == getattr(config, "attention_chunk_size", None):
        chunks, stock_rule = packing.positions().to(device) // size, rule

        def rule(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            """A later sequence counts its chunks from its own start."""
            within = (key <= query) & (at(chunks, row, query) == at(chunks, row, key))
            return within.where(at(numbers, row, query) > 0, stock_rule(row, head, query, key))

    skips = {"allow_is_causal_skip": False} | ({"allow_is_bidirectional_skip": False} if is_bidirectional else {})
    return request | skips | {"mask_function": and_masks(rule, same_sequence)}
