"""Random packed weights, and a decoder that shares nothing with the kernels or their reference."""

import math

import torch

from hub_kernels.ops import PackedWeight

E8M0, E4M3 = torch.float8_e8m0fnu, torch.float8_e4m3fn
WHOLE = 2**30  # as a block's size, all of that axis


def _minifloat(code, exponent_bits, mantissa_bits):
    exponent, mantissa = divmod(code % 2 ** (exponent_bits + mantissa_bits), 2**mantissa_bits)
    size = (mantissa / 2**mantissa_bits + (exponent > 0)) * 2.0 ** (max(exponent, 1) - 2 ** (exponent_bits - 1) + 1)
    return -size if code >> (exponent_bits + mantissa_bits) else size


_E2M1_VALUES = [_minifloat(code, 2, 1) for code in range(16)]
_E8M0_VALUES = [2.0 ** (code - 127) for code in range(255)] + [math.nan]
CODE_VALUES = {
    "mxfp4": _E2M1_VALUES,
    "nvfp4": _E2M1_VALUES,
    "int4": [code - 8.0 for code in range(16)],
    "fp8": [math.nan if code % 128 == 127 else _minifloat(code, 4, 3) for code in range(256)],
}
FORMATS = list(CODE_VALUES)

# A format, a block, the scales' dtype, the parts of the global scale, and whether that divides.
KINDS = {
    "mxfp4": ("mxfp4", (1, 32), torch.uint8, 0, False),
    "nvfp4": ("nvfp4", (1, 16), E4M3, 2, True),
    "int4": ("int4", (1, 32), torch.bfloat16, 0, False),
    "fp8": ("fp8", (128, 128), torch.float32, 0, False),
    "mxfp4-e8m0": ("mxfp4", (1, 32), E8M0, 0, False),
    "nvfp4-no-global": ("nvfp4", (1, 16), E4M3, 0, False),
    "nvfp4-times-1": ("nvfp4", (1, 16), E4M3, 1, False),
    "nvfp4-times-2": ("nvfp4", (1, 16), E4M3, 2, False),
    "nvfp4-over-1": ("nvfp4", (16, 48), E4M3, 1, True),
    "int4-float16": ("int4", (1, 128), torch.float16, 0, False),
    "int4-float32": ("int4", (3, 96), torch.float32, 0, False),
    "int4-e8m0": ("int4", (1, 64), torch.uint8, 0, False),
    "int4-channel": ("int4", (1, WHOLE), torch.bfloat16, 0, False),
    "fp8-bfloat16": ("fp8", (128, 128), torch.bfloat16, 0, False),
    "fp8-e8m0": ("fp8", (1, 32), E8M0, 0, False),
    "fp8-channel": ("fp8", (1, WHOLE), torch.float16, 0, False),
    "fp8-tensor": ("fp8", (WHOLE, WHOLE), torch.float32, 0, False),
}
VARIANTS = [kind for kind in KINDS if kind not in FORMATS]


def _look_up(table, numbers):
    return torch.tensor(table, dtype=torch.float64, device=numbers.device)[numbers.long()]


def values_of(weight):
    """In float64, with the two roundings to fp32 that define a weight."""
    numbers = weight.codes.contiguous().view(torch.uint8)
    if weight.format != "fp8":
        numbers = torch.stack([numbers % 16, numbers // 16], -1).flatten(-2)
    rows, columns = (torch.arange(size, device=numbers.device) for size in numbers.shape[-2:])
    table = {E8M0: _E8M0_VALUES, torch.uint8: _E8M0_VALUES, E4M3: CODE_VALUES["fp8"]}.get(weight.scales.dtype)
    scales = _look_up(table, weight.scales.view(torch.uint8)) if table else weight.scales.double()
    scales = scales[..., rows[:, None] // weight.block[0], columns // weight.block[1]]
    if weight.global_scale is not None:
        factors = weight.global_scale.double()[..., rows * weight.global_scale.shape[-1] // len(rows), None]
        scales = (scales / factors if weight.global_divides else scales * factors).float().double()
    return (_look_up(CODE_VALUES[weight.format], numbers) * scales).float().double()


def as_codes(name, numbers):
    """From one number a weight."""
    numbers = numbers.to(torch.uint8)
    if name == "fp8":
        return numbers.view(E4M3)
    pairs = numbers[..., 0::2] + 16 * numbers[..., 1::2]
    return pairs.view(torch.int32) if name == "int4" else pairs


def as_scales(sizes, dtype):
    return (sizes.log2().round() + 127).to(torch.uint8).view(dtype) if dtype in (E8M0, torch.uint8) else sizes.to(dtype)


def random_packed(kind, shape, device, *, size=None, block=None, seed=0):
    """All finite codes are as likely, and scales differ by up to 4 times. Weights are of about this size."""
    name, usual_block, scale_dtype, parts, divides = KINDS[kind]
    (*stack, outputs, inputs), block = shape, block or usual_block
    generator, values = torch.Generator().manual_seed(seed), torch.tensor(CODE_VALUES[name])
    finite = values.isfinite().nonzero()[:, 0]
    codes = as_codes(name, finite[torch.randint(len(finite), shape, generator=generator)]).to(device)

    def near_one(*sizes):
        return (2 ** (2 * torch.rand(*stack, *sizes, generator=generator) - 1)).to(device)

    scales = near_one(-(-outputs // block[0]), -(-inputs // block[1]))
    unit = (size or inputs**-0.5) / 1.3 / values[finite].square().mean().sqrt().item()
    if not parts:
        return PackedWeight(name, codes, as_scales(unit * scales, scale_dtype), block)
    factors = unit / 200 * near_one(parts).sqrt()  # As in checkpoints, the scales reach the top of their range.
    return PackedWeight(name, codes, (200 * scales).to(scale_dtype), block, factors ** (-1 if divides else 1), divides)


def every_code(name, shape, device):
    """Each finite code in each place of a row, given as many rows as codes. The weights are exact in 16 bits."""
    _, block, scale_dtype, _, _ = KINDS[name]
    *stack, outputs, inputs = shape
    finite = torch.tensor(CODE_VALUES[name]).isfinite().nonzero()[:, 0]
    places = torch.arange(inputs)
    numbers = finite[(torch.arange(outputs)[:, None] + places * (places + 1) // 2) % len(finite)]
    blocks = *stack, -(-outputs // block[0]), -(-inputs // block[1])
    scales = as_scales(2.0 ** (torch.arange(math.prod(blocks)) % 7 - 4).view(blocks), scale_dtype)
    return PackedWeight(name, as_codes(name, numbers.repeat(*stack, 1, 1)).to(device), scales.to(device), block)


def moved(weight, move):
    """With each tensor as `move` lays it out. One-byte floats go as bytes, which every op of torch takes."""

    def change(tensor):
        return move(tensor.view(torch.uint8)).view(tensor.dtype) if tensor.element_size() == 1 else move(tensor)

    return PackedWeight(*(change(part) if torch.is_tensor(part) else part for part in weight))
