"""Makes a packed model from a bare config that has a `quantization_config`. Its codes are drawn on the device."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM

from ...integrations.packed import pieces, places
from ...integrations.packed.layouts import LAYOUTS
from ...integrations.packed.schemes import Scheme, UnsupportedError, schemes_of
from ...integrations.packed.writing import stored_parts
from ...ops import PackedWeight

_DEVIATION = 0.02  # as transformers draws weights
_CODE_DEVIATIONS = {"mxfp4": 2.9, "nvfp4": 2.9, "int4": 4.6, "fp8": 0.5}
_BELOW_TWO = 0b10111111  # a mask for e4m3


def random_packed_model(config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """`from_pretrained` gets the packed weights, and draws the missing ones. It needs `enable()`."""
    method = config.quantization_config.get("quant_method")
    try:
        scheme = schemes_of(config.quantization_config)[-1]
    except UnsupportedError as error:
        raise ValueError(f"expected a config of weights that can stay packed, but {error}") from None
    layout = next(one for one in LAYOUTS if (one.method, one.format) == (method, scheme.format))
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    tensors: dict[str, torch.Tensor] = {}
    for name, is_flipped in places.worth_packing(empty, ()).items():
        weight = empty.get_parameter(name)
        if weight.dim() == 3 or method != "mxfp4":  # gpt-oss packs only its experts.
            packed = random_packed_weight(scheme, (weight.mT if is_flipped else weight).shape, device)
            tensors |= stored_parts(name, packed, layout)
    return type(empty).from_pretrained(None, config=empty.config, state_dict=tensors, dtype=dtype, device_map=device)


def random_packed_weight(scheme: Scheme, shape: torch.Size, device: torch.device) -> PackedWeight:
    *stack, height, width = shape
    kind, block = pieces.CODES[scheme.format], (scheme.block[0] or height, scheme.block[1] or width)
    size = *stack, height, width // kind.values * kind.dtype.itemsize
    codes = torch.randint(256, size, dtype=torch.uint8, device=device)
    sizes = torch.empty(pieces.grid_of(shape, block), device=device).uniform_(0.7, 1.3)
    usual, overall = _DEVIATION / _CODE_DEVIATIONS[scheme.format], None
    if scheme.format == "mxfp4":
        scales = (usual * sizes).log2().round().add(127).to(torch.uint8)
    elif scheme.format == "nvfp4":
        scales, overall = (usual * sizes).to(torch.float8_e4m3fn), torch.ones(*stack, 1, device=device)
    elif scheme.format == "int4":  # The codes' mean is not 0, so the scales have either sign.
        scales = (usual * sizes * torch.randn_like(sizes).sign()).bfloat16()
    else:
        codes, scales = codes.bitwise_and_(_BELOW_TWO), usual * sizes
    return PackedWeight(scheme.format, codes.view(kind.dtype), scales, block, overall)
