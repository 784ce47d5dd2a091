"""Finds the packed weights among a checkpoint's tensors, and checks them before any is read."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops import PackedWeight
from . import pieces
from .layouts import LAYOUTS, UNUSED, Layout
from .schemes import Scheme
from .tensor import PackedTensor

_WIDE = (torch.float32, torch.bfloat16, torch.float16)
_POWERS_OF_TWO = (torch.uint8, torch.float8_e8m0fnu)
_SCALES = {"mxfp4": _POWERS_OF_TWO, "nvfp4": (torch.float8_e4m3fn,), "int4": _WIDE, "fp8": _WIDE + _POWERS_OF_TWO}
_TYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "U8": torch.uint8, "I32": torch.int32}
_TYPES |= {"I64": torch.int64, "F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu}  # in safetensors' words
_DAMAGED = "The checkpoint is damaged, or its quantization_config doesn't describe it: download or export it again"


class Header(NamedTuple):
    dtype: torch.dtype | None
    shape: tuple[int, ...]


def header_of(stored: Any) -> Header:
    """Of a tensor, or of safetensors' handle on one."""
    if isinstance(stored, Tensor):
        return Header(stored.dtype, tuple(stored.shape))
    return Header(_TYPES.get(stored.get_dtype()), tuple(stored.get_shape()))


@dataclass
class Stored:
    """A packed weight in a checkpoint. To transformers' loader it looks like the handle on a 16-bit one."""

    layout: Layout
    tensors: dict[str, Any]  # by their roles
    shape: tuple[int, ...]
    block: tuple[int, int]
    dtype: torch.dtype = torch.bfloat16
    is_flipped: bool = False  # the model holds its transpose

    def size(self) -> int:
        headers = map(header_of, self.tensors.values())
        return sum(math.prod(shape) * dtype.itemsize for dtype, shape in headers if dtype is not None)

    def __getitem__(self, everything: object) -> Tensor:
        codes, scales, overall = (self.tensors[role][...] if role in self.tensors else None for role in pieces.PARTS)
        assert codes is not None and scales is not None
        weight = PackedWeight(
            self.layout.format,
            codes.reshape(*self.shape[:-1], -1),
            scales.reshape(pieces.grid_of(self.shape, self.block)),
            self.block,
            None if overall is None else overall.float().reshape(*self.shape[:-2], -1),
            self.layout.global_divides,
        )
        aligned = pieces.each_part(weight, lambda part: part.clone() if part.data_ptr() % 16 else part.contiguous())
        tensor = PackedTensor(aligned, self.dtype)[..., : self.shape[-1]]
        return tensor.mT if self.is_flipped else tensor


class Contents(NamedTuple):
    packed: dict[str, Stored]  # by the names that they would have in 16 bits
    plain: dict[str, Any]
    unused: dict[str, Any]


def contents_of(
    tensors: Mapping[str, Any], method: str, schemes: Sequence[Scheme], is_wanted: Callable[[str], object]
) -> Contents:
    """`is_wanted` tells whether the model has a place for a tensor, whose name may just look like a scale's."""
    layouts = [one for one in LAYOUTS if one.method == method and one.format in {scheme.format for scheme in schemes}]
    packed, plain = {}, dict(tensors)
    for name, stored in tensors.items():
        if candidates := list(_candidates(name, header_of(stored), layouts)):
            weight, layout = _complete(candidates, tensors)
            roles = {role: plain.pop(one) for role, one in layout.names(weight).items() if one in plain}
            packed[weight] = _checked(weight, layout, roles, schemes)
    unused = [name for name in plain if name in packed or (name.endswith(UNUSED) and not is_wanted(name))]
    strays = _ends_of_parts(layouts)
    for name in plain:
        if name.endswith(strays) and not is_wanted(name):
            formats = " or ".join(sorted({one.format for one in layouts}))
            raise ValueError(f"expected packed weights in {formats}, but {name} is part of no such weight. {_DAMAGED}")
    return Contents(packed, plain, {name: plain.pop(name) for name in unused})


def _candidates(name: str, header: Header, layouts: Sequence[Layout]) -> Iterator[tuple[str, Layout]]:
    """The layouts in which this tensor could hold codes, each with the weight's name."""
    for layout in layouts:
        suffix = layout.codes.removeprefix("{weight}")
        is_scales = name.endswith(("scale", "scale_inv"))
        if name.endswith(suffix) and not is_scales and header.dtype is pieces.CODES[layout.format].dtype:
            yield name.removesuffix(suffix), layout


def _complete(candidates: list[tuple[str, Layout]], tensors: Mapping[str, Any]) -> tuple[str, Layout]:
    lacking = []
    for weight, layout in candidates:
        missing = [name for role, name in layout.names(weight).items() if role != "shape" and name not in tensors]
        if not missing:
            return weight, layout
        lacking.append(f"expected {' and '.join(missing)} beside the {layout.format} codes of {weight}")
    raise ValueError(f"{lacking[0]}, but there is no such tensor. {_DAMAGED}")


def _checked(name: str, layout: Layout, tensors: dict[str, Any], schemes: Sequence[Scheme]) -> Stored:
    def refuse(role: str, expected: str) -> ValueError:
        dtype, shape = header_of(tensors[role])
        return ValueError(f"expected {layout.names(name)[role]} {expected}, got {dtype} {list(shape)}. {_DAMAGED}")

    sizes, values = header_of(tensors["codes"]).shape, pieces.CODES[layout.format].values
    if layout.block_bytes:
        if sizes[-1:] != (layout.block_bytes,) or len(sizes) < 2:
            raise refuse("codes", f"in blocks of {layout.block_bytes} bytes")
        sizes = *sizes[:-2], sizes[-2] * sizes[-1]
    if len(sizes) not in (2, 3) or 0 in sizes:
        raise refuse("codes", "as a matrix or a stack of matrices")
    shape = padded = *sizes[:-1], sizes[-1] * values
    if "shape" in tensors:
        shape = tuple(tensors["shape"][...].flatten().tolist())
        if shape[:-1] != padded[:-1] or not 0 <= padded[-1] - shape[-1] < values:
            raise refuse("codes", f"to hold a weight of {list(shape)}")

    dtype, grid = header_of(tensors["scales"])
    if dtype not in _SCALES[layout.format]:
        raise refuse("scales", f"as {' or '.join(map(str, _SCALES[layout.format]))}")
    blocks = [
        (one.block[0] or padded[-2], one.block[1] or padded[-1]) for one in schemes if one.format == layout.format
    ]
    block = next((one for one in blocks if _without_ones(pieces.grid_of(shape, one)) == _without_ones(grid)), None)
    if block is None:
        raise refuse("scales", f"of size {' or '.join(str(list(pieces.grid_of(shape, one))) for one in blocks)}")
    if "global_scale" in tensors:
        dtype, sizes = header_of(tensors["global_scale"])
        if dtype not in _WIDE or math.prod(sizes) != math.prod(shape[:-2]):
            raise refuse("global_scale", "with one number for each matrix")
    return Stored(layout, tensors, shape, block)


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _ends_of_parts(layouts: Sequence[Layout]) -> tuple[str, ...]:
    """Of the names of tensors that change what a weight means, and so must not be left over."""
    ends = {name for one in layouts for stem in ("weight", "_proj") for name in one.names(stem).values()}
    return *(ends - {"weight", "_proj", ".scale"}), "weight_zero_point", "weight_g_idx", "pre_quant_scale"
