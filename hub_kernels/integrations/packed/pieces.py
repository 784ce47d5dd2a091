"""Cuts and joins packed weights without decoding them. None means that the result would need other scales."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops import PackedWeight


class Codes(NamedTuple):
    dtype: torch.dtype
    values: int  # in one element


CODES = {
    "mxfp4": Codes(torch.uint8, 2),
    "nvfp4": Codes(torch.uint8, 2),
    "int4": Codes(torch.int32, 8),
    "fp8": Codes(torch.float8_e4m3fn, 1),
}
PARTS = ("codes", "scales", "global_scale")


def shape_of(weight: PackedWeight) -> tuple[int, ...]:
    return *weight.codes.shape[:-1], weight.codes.shape[-1] * CODES[weight.format].values


def grid_of(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    """The shape of the scales."""
    return *shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1])


def parts_of(weight: PackedWeight) -> dict[str, Tensor]:
    return {name: part for name in PARTS if (part := getattr(weight, name)) is not None}


def each_part(weight: PackedWeight, change: Callable[[Tensor], Tensor]) -> PackedWeight:
    changed: dict[str, Any] = {name: change(part) for name, part in parts_of(weight).items()}
    return weight._replace(**changed)


def rows(weight: PackedWeight, start: int, stop: int) -> PackedWeight | None:
    """These rows of each matrix, as views."""
    height, overall = weight.block[0], weight.global_scale
    if start % height and start // height != (stop - 1) // height:
        return None
    if overall is not None:
        run = weight.codes.shape[-2] // overall.shape[-1]
        if (start % run or stop % run) and start // run != (stop - 1) // run:
            return None
        overall = overall[..., start // run : -(-stop // run)]
    scales = weight.scales[..., start // height : -(-stop // height), :]
    return weight._replace(codes=weight.codes[..., start:stop, :], scales=scales, global_scale=overall)


def transposed(weight: PackedWeight) -> PackedWeight | None:
    if CODES[weight.format].values > 1 or weight.global_scale is not None:
        return None
    return each_part(weight, lambda part: part.mT.contiguous())._replace(block=weight.block[::-1])


def stacked(weights: Sequence[PackedWeight]) -> PackedWeight | None:
    if not _are_alike(weights, lambda part: part.shape) or weights[0].codes.dim() != 2:
        return None
    return _joined(weights, lambda name: torch.stack)


def on_top_of_each_other(weights: Sequence[PackedWeight]) -> PackedWeight | None:
    """With the rows of all."""
    height, is_global = weights[0].block[0], weights[0].global_scale is not None
    if not _are_alike(weights, lambda part: part.shape if is_global else (*part.shape[:-2], part.shape[-1])):
        return None
    if any(one.codes.shape[-2] % height for one in weights[:-1]):
        return None
    return _joined(weights, lambda name: partial(torch.cat, dim=-1 if name == "global_scale" else -2))


def _are_alike(weights: Sequence[PackedWeight], size: Callable[[Tensor], object]) -> bool:
    def kind(weight: PackedWeight) -> object:
        parts = [(part.dtype, size(part)) for part in parts_of(weight).values()]
        return weight.format, weight.block, weight.global_divides, parts

    first = kind(weights[0])
    return all(kind(one) == first for one in weights[1:])


def _joined(weights: Sequence[PackedWeight], joiner: Callable[[str], Callable[..., Tensor]]) -> PackedWeight:
    joined: dict[str, Any] = {}
    for name, first in parts_of(weights[0]).items():
        dtype = torch.uint8 if first.element_size() == 1 else first.dtype  # torch has few ops for floats of 8 bits
        joined[name] = joiner(name)([getattr(one, name).view(dtype) for one in weights]).view(first.dtype)
    return weights[0]._replace(**joined)
