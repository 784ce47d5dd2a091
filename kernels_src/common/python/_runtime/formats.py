"""Quantised weights in the layouts of their checkpoints: the descriptor, its checks and its values."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .checks import check_dtype, check_tensor, show
from .fallback import Obstacle, obstacle_to


class PackedWeight(NamedTuple):
    """A quantised matrix [out, in], or a stack of them, as its checkpoint stores it. It gets no gradient.

    A weight is its code's value times its block's scale, taken in fp32. The first code of a word is in its lowest bits.

    Attributes:
        format: "mxfp4", "nvfp4", "int4" or "fp8".
        codes: uint8 [..., out, in / 2] with two e2m1 numbers a byte, for the FP4 formats; int32 [..., out, in / 8]
            with eight numbers that are 8 too large, for "int4"; float8_e4m3fn [..., out, in] for "fp8".
        scales: [..., ceil(out / block[0]), ceil(in / block[1])]. They are float8_e8m0fnu or its bytes as uint8 for
            "mxfp4", and float8_e4m3fn for "nvfp4". The other two take the first kind, float32, bfloat16 or float16.
        block: how many outputs and how many inputs share a scale.
        global_scale: for "nvfp4", None or float32 [..., parts]. It multiplies the scales, with one value for each of
            `parts` equal runs of the outputs.
        global_divides: whether it divides them instead.
    """

    format: str
    codes: Tensor
    scales: Tensor
    block: tuple[int, int]
    global_scale: Tensor | None = None
    global_divides: bool = False


class _Format(NamedTuple):
    word: torch.dtype
    codes_per_word: int
    scale_dtypes: tuple[torch.dtype, ...]
    block_step: int = 32  # The kernels take blocks whose inputs are a multiple of this.
    has_global_scale: bool = False


_POWERS_OF_TWO = torch.float8_e8m0fnu, torch.uint8
_ANY_SCALES = torch.float32, torch.bfloat16, torch.float16, *_POWERS_OF_TWO
# In the order of the enum in common/formats.h.
_FORMATS = {
    "mxfp4": _Format(torch.uint8, 2, _POWERS_OF_TWO),
    "nvfp4": _Format(torch.uint8, 2, (torch.float8_e4m3fn,), 16, True),
    "int4": _Format(torch.int32, 8, _ANY_SCALES),
    "fp8": _Format(torch.float8_e4m3fn, 1, _ANY_SCALES),
}
_NAMES = tuple(_FORMATS)
_CHUNK, _MOST_WIDTH = 32, 2**24  # as in common/formats.h

# The format's number, the block's two sizes, whether the global scale divides, and whether the weight is transposed.
Packing = tuple[int, int, int, int, int]


def is_packed(weight: object) -> bool:
    """Each build has its own copy of the class."""
    return isinstance(weight, tuple) and hasattr(weight, "codes")


def packed_shape(weight: PackedWeight) -> tuple[int, ...]:
    *others, words = weight.codes.shape
    return *others, words * _FORMATS[weight.format].codes_per_word


def check_packed(name: str, weight: Any, stack: tuple[str, ...] | None, first: Tensor | None = None) -> Obstacle:
    """`stack` names the axes before those of the matrix, and None allows any. Reads what `checked_once` allows."""
    if not is_packed(weight):
        raise TypeError(f"expected {name} as a PackedWeight, got {type(weight).__name__}")
    kind, codes, scales, block, global_scale, _ = weight
    if not isinstance(kind, str) or kind not in _FORMATS:
        raise ValueError(f"expected {name}.format to be one of {', '.join(_FORMATS)}, got {kind!r}")
    traits, advice = _FORMATS[kind], f"pass it as the {kind} checkpoint stores it"
    check_tensor(f"{name}.codes", codes, None if stack is None else (*stack, "out", "words"), first, advice)
    check_dtype(f"{name}.codes", codes, [traits.word], advice)
    if codes.dim() < 2:
        raise ValueError(f"expected {name}.codes with at least two axes, got {show(codes.shape)}; {advice}")
    if not isinstance(block, tuple) or len(block) != 2 or not all(isinstance(one, int) and one > 0 for one in block):
        raise ValueError(f"expected {name}.block as a tuple of two positive integers, got {block!r}")
    *leading, outputs, inputs = packed_shape(weight)
    blocks = (*leading, -(-outputs // block[0]), -(-inputs // block[1]))
    check_tensor(f"{name}.scales", scales, blocks, codes, f"give one for each block of {block[0]} by {block[1]}")
    check_dtype(f"{name}.scales", scales, traits.scale_dtypes, advice)
    if global_scale is not None:
        if not traits.has_global_scale:
            raise ValueError(f"expected no {name}.global_scale for {kind}, got one; multiply it into the scales")
        check_tensor(f"{name}.global_scale", global_scale, (*leading, "parts"), codes)
        check_dtype(f"{name}.global_scale", global_scale, [torch.float32])
        if (parts := global_scale.shape[-1]) == 0 or outputs % parts:
            raise ValueError(f"expected {name}.global_scale with parts that divide {outputs} outputs, got {parts}")

    if inputs % _CHUNK or (block[1] < inputs and block[1] % traits.block_step):
        return (
            f"the kernels take {kind} weights whose inputs are a multiple of {_CHUNK}, in blocks of a multiple of "
            f"{traits.block_step}, got {inputs} in blocks of {block[1]}"
        )
    if max(outputs, inputs) > _MOST_WIDTH:
        return f"the kernels take packed weights with widths of at most {_MOST_WIDTH}, got {outputs} by {inputs}"
    return obstacle_to(None, codes, scales, global_scale)


def check_frozen(name: str, weight: PackedWeight) -> None:
    _, codes, scales, _, global_scale, _ = weight
    is_trained = (
        codes.requires_grad or scales.requires_grad or (global_scale is not None and global_scale.requires_grad)
    )
    if is_trained and torch.is_grad_enabled():
        raise ValueError(
            f"expected {name} frozen, as a packed weight has no gradient, got codes or scales that require one; "
            "train a LoRA adapter, or unpack the weight"
        )


def native_arguments(weight: PackedWeight) -> tuple[Tensor, Tensor, Tensor | None, Packing]:
    """The weight as the native ops take it. Their interface doesn't know the dtype e8m0."""
    kind, codes, scales, block, global_scale, divides = weight
    scales = scales.view(torch.uint8) if scales.dtype == torch.float8_e8m0fnu else scales
    return codes, scales, global_scale, (_NAMES.index(kind), block[0], block[1], int(divides), 0)


def operand_shape(data: Tensor, packing: Packing | None) -> tuple[int, ...]:
    """The shape that a native op's weight stands for."""
    if packing is None:
        return tuple(data.shape)
    *stack, outputs, words = data.shape
    inputs = words * _FORMATS[_NAMES[packing[0]]].codes_per_word
    return (*stack, inputs, outputs) if packing[4] else (*stack, outputs, inputs)


def from_packing(codes: Tensor, scales: Tensor, global_scale: Tensor | None, packing: Packing) -> PackedWeight:
    return PackedWeight(_NAMES[packing[0]], codes, scales, (packing[1], packing[2]), global_scale, bool(packing[3]))


def unpacked(weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    """The weight's values, in plain PyTorch."""
    *_, outputs, inputs = packed_shape(weight)
    device, (block_rows, block_cols) = weight.codes.device, weight.block
    scales = _scale_values(weight.scales)[..., torch.arange(outputs, device=device) // block_rows, :]
    if weight.global_scale is not None:
        factors = weight.global_scale.repeat_interleave(outputs // weight.global_scale.shape[-1], -1)[..., None]
        scales = scales / factors if weight.global_divides else scales * factors
    scales = scales.index_select(-1, torch.arange(inputs, device=device) // block_cols)
    return (_code_values(weight.format, weight.codes) * scales).to(dtype)


def _scale_values(scales: Tensor) -> Tensor:
    if scales.dtype != torch.uint8:
        return scales.float()
    return torch.where(scales == 255, torch.nan, (scales.double() - 127).exp2().float())


def _code_values(kind: str, codes: Tensor) -> Tensor:
    if kind == "fp8":
        return codes.float()
    shifts = 4 * torch.arange(_FORMATS[kind].codes_per_word, dtype=codes.dtype, device=codes.device)
    nibbles = (codes[..., None] >> shifts).flatten(-2) & 15
    if kind == "int4":
        return nibbles.float() - 8
    steps = (nibbles & 7).float()
    sizes = torch.where(steps < 4, steps / 2, torch.where(steps < 7, steps - 2, 6))
    return torch.where(nibbles < 8, sizes, -sizes)
