"""Writes packed checkpoints from the formats' descriptions, with random codes, and beside each its 32-bit twin."""

import json
import math
import re
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from ..integrations.causal import tiny_causal

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
E4M3 = torch.float8_e4m3fn
WEIGHTS = "model.safetensors"
_SIZES = {"intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
_ALL_EXPERTS = {"num_experts_per_tok": 6}  # so that rounding to 16 bits can't change a router's choice
_CHANGES = {
    "qwen3_moe": {"moe_intermediate_size": 32, **_ALL_EXPERTS},
    "gpt_oss": {"sliding_window": 5, **_ALL_EXPERTS},
    "mixtral": _ALL_EXPERTS,
    "granitemoe": {"attention_multiplier": 32**-0.5, **_ALL_EXPERTS},
    "qwen2": {"tie_word_embeddings": False},
}
_PACKED = re.compile(r"(_proj|\.w[123]|put_linear)(\.weight)?$")


def _spread(scales, shape, block):
    rows, columns = (torch.arange(size) // side for size, side in zip(shape[-2:], block, strict=True))
    return scales.double()[..., rows, :][..., columns]


def _scales(shape, block, size):
    grid = (*shape[:-2], math.ceil(shape[-2] / block[0]), math.ceil(shape[-1] / block[1]))
    return size * (0.5 + torch.rand(grid))


def _fp4(shape):
    nibbles = torch.randint(16, shape)
    return (nibbles[..., 0::2] + 16 * nibbles[..., 1::2]).to(torch.uint8), E2M1[nibbles]


def _mxfp4(shape):
    codes, values = _fp4(shape)
    exponents = torch.randint(121, 124, (*shape[:-1], shape[-1] // 32))
    return codes, exponents.to(torch.uint8), values * _spread(2.0 ** (exponents - 127), shape, (1, 32))


def gpt_oss(name, shape):
    codes, scales, values = _mxfp4(shape)
    return {f"{name}_blocks": codes.unflatten(-1, (-1, 16)), f"{name}_scales": scales}, values


def ct_mxfp4(name, shape):
    codes, scales, values = _mxfp4(shape)
    return {f"{name}_packed": codes, f"{name}_scale": scales}, values


def _nvfp4(shape):
    codes, values = _fp4(shape)
    scales = _scales(shape, (1, 16), 100).to(E4M3)
    return codes, scales, values * _spread(scales, shape, (1, 16)), 0.5 + torch.rand(())


def ct_nvfp4(name, shape):
    codes, scales, values, factor = _nvfp4(shape)
    divisor, module = (2000 * factor).reshape(1), name.removesuffix(".weight")
    stored = {f"{name}_packed": codes, f"{name}_scale": scales, f"{name}_global_scale": divisor}
    return stored | {f"{module}.input_global_scale": torch.rand(1)}, values / divisor


def modelopt(name, shape):
    if "self_attn" in name:
        codes, scale = (60 * torch.randn(shape)).to(E4M3), 0.002 + 0.001 * torch.rand(())
        return {name: codes, f"{name}_scale": scale}, codes.double() * scale
    codes, scales, values, factor = _nvfp4(shape)
    stored = {name: codes, f"{name}_scale": scales, f"{name}_scale_2": factor / 2000}
    return stored | {name.replace(".weight", ".input_scale"): torch.rand(())}, values * (factor / 2000)


def int4(name, shape, group=32):
    numbers = torch.randint(-8, 8, shape)
    padded = torch.nn.functional.pad(numbers + 8, (0, -shape[-1] % 8))
    words = sum(padded[..., place::8] << (4 * place) for place in range(8))
    codes = torch.where(words < 2**31, words, words - 2**32).int()
    scales = _scales(shape, (1, group), 0.03).bfloat16()
    stored = {f"{name}_packed": codes, f"{name}_scale": scales, f"{name}_shape": torch.tensor(shape, dtype=torch.int32)}
    return stored, numbers * _spread(scales, shape, (1, group))


def fp8(name, shape, block=(32, 64), suffix="_scale_inv"):
    codes, scales = (60 * torch.randn(shape)).to(E4M3), _scales(shape, block, 0.002)
    return {name: codes, name + suffix: scales}, codes.double() * _spread(scales, shape, block)


def ct_mixed(name, shape):
    return fp8(name, shape, (1, shape[-1]), "_scale") if "self_attn" in name else int4(name, shape, 64)


def group(stored_as, kind, bits, **weights):
    return {"targets": ["Linear"], "format": stored_as, "weights": {"type": kind, "num_bits": bits} | weights}


def compressed(*groups, **entries):
    named = {f"group_{number}": one for number, one in enumerate(groups)}
    usual = {"quant_method": "compressed-tensors", "quantization_status": "compressed", "ignore": ["lm_head"]}
    return usual | {"format": groups[0]["format"], "config_groups": named} | entries


INT4_GROUP = group("pack-quantized", "int", 4, strategy="group", group_size=32)
INT4 = compressed(INT4_GROUP)
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 64]}
NVFP4 = compressed(group("nvfp4-pack-quantized", "float", 4, strategy="tensor_group", group_size=16))
_MXFP4 = compressed(group("mxfp4-pack-quantized", "float", 4, strategy="group", group_size=32))
_MIXED = compressed(
    group("float-quantized", "float", 8, strategy="channel"),
    group("pack-quantized", "int", 4, strategy="group", group_size=64),
)
_LAYERS = {"attention": {"quant_algo": "FP8"}, "experts": {"quant_algo": "NVFP4", "group_size": 16}}
_MODELOPT = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": _LAYERS}


class Case(NamedTuple):
    family: str
    encode: object
    config: dict


CASES = {
    "mxfp4": Case("gpt_oss", gpt_oss, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}),
    "fp8": Case("qwen3_moe", fp8, FP8),
    "int4": Case("qwen3_moe", int4, INT4),
    "nvfp4": Case("qwen3_moe", ct_nvfp4, NVFP4),
    "modelopt": Case("mixtral", modelopt, _MODELOPT),
    "dense": Case("qwen2", int4, INT4),
    "mixed": Case("mixtral", ct_mixed, _MIXED),
    "fused-fp8": Case("granitemoe", fp8, FP8),
    "fused-mxfp4": Case("granitemoe", ct_mxfp4, _MXFP4),
}
FORMATS = ["mxfp4", "fp8", "int4", "nvfp4"]


def save_plain(folder, family, **changes):
    model = tiny_causal(family, **_SIZES | _CHANGES.get(family, {}) | changes)
    model.generation_config.eos_token_id, model.generation_config.pad_token_id = None, 0
    model.save_pretrained(folder)
    return folder


def write(folder, case, packs=_PACKED, **changes):
    """Returns the folders of the packed checkpoint and of its twin."""
    packed, twin = (save_plain(folder / name, case.family, **changes) for name in ("packed", "twin"))
    stored, plain = {}, load_file(twin / WEIGHTS)
    for name, weight in plain.items():
        if not packs.search(name) or (case.family == "gpt_oss" and "experts" not in name):
            stored[name] = weight
            continue
        flip = (lambda one: one.mT) if case.family == "gpt_oss" else (lambda one: one)
        tensors, values = case.encode(name, tuple(flip(weight).shape))
        stored |= tensors
        plain[name] = flip(values).float().contiguous()
    save_file(plain, twin / WEIGHTS, {"format": "pt"})
    save_file(stored, packed / WEIGHTS, {"format": "pt"})
    change_config(packed, quantization_config=case.config)
    return packed, twin


def change_config(folder, **entries):
    config = json.loads((folder / "config.json").read_text()) | entries
    (folder / "config.json").write_text(json.dumps({name: one for name, one in config.items() if one is not None}))


def assert_same_files(got, expected):
    ours, theirs = load_file(got / WEIGHTS), load_file(expected / WEIGHTS)
    assert ours.keys() == theirs.keys()
    for name, one in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (one.dtype, one.shape), name
        assert torch.equal(ours[name].flatten().view(torch.uint8), one.flatten().view(torch.uint8)), name
    configs = (json.loads((one / "config.json").read_text()).get("quantization_config") for one in (got, expected))
    assert next(configs) == next(configs)
