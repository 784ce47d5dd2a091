"""The adapter for LoRA on an `nn.Linear`. A model has hundreds of these, so a call reads as little as it can."""

from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled

from ...plain import is_hooked
from .. import linear, probes
from ..calls import KERNEL_FLOATS, obstacle_for
from ..forwards import stock_forward
from ..packed.tensor import PackedTensor, for_kernel
from ..plans import Forward, Plan, note_stock_call, plan_of
from . import layers
from .layers import TENSORS, weight_of
from .product import kept_by_dropout, lora_linear, packed_lora_linear

_BASES = (*TENSORS, PackedTensor)
_verdicts: dict[tuple[type, Forward], bool] = {}


def recognise(module: Any) -> Plan | None:
    if not layers.is_a(module, "LoraLayer") or layers.is_a(module, "ParamWrapper"):
        return None
    if not layers.is_a(module, "Linear") or not isinstance(module.base_layer, nn.Linear):
        return Plan("gemm", reason="it adapts another layer than a plain nn.Linear")
    if not layers.has_peft_code(module):
        return Plan("gemm", reason=layers.OWN_FORWARD)
    if stock_forward(type(module.base_layer)) is not stock_forward(nn.Linear):
        return Plan("gemm", reason=layers.NOT_PLAIN)
    if module.lora_variant and module.lora_variant.keys() >= set(module.lora_A):
        return Plan("gemm", reason=layers.VARIANT)
    kind = type(module), stock_forward(type(module))
    if kind not in _verdicts:
        _verdicts[kind] = _probe(module)
    if not _verdicts[kind]:
        return Plan("gemm", reason=layers.OTHER_FORMULA)
    return Plan("gemm", _run, covers=("base_layer", *layers.CHILDREN), needs_build=False)


def _run(layer: Any, stock: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 1:
        out: Tensor | str = "it gets more than an input, as in a batch that mixes adapters"
    else:
        out = obstacle_for(args[0]) or _fused(layer, args[0])
    if type(out) is not str:
        return out
    note_stock_call(layer, out)
    return stock(layer, *args, **kwargs)


def _fused(layer: Any, x: Tensor) -> Tensor | str:
    """The layer's result, or why PEFT has to compute it."""
    if layer.disable_adapters or layer.merged:
        return layers.IDLE
    children, names = layer._modules, layer.active_adapters
    firsts = children["lora_A"]._modules
    if len(names) != 1 or names[0] not in firsts:
        names = [name for name in names if name in firsts]
        if len(names) != 1:
            return "it has several active adapters, or none"
    name = names[0]
    base, first, second = children["base_layer"], firsts[name], children["lora_B"]._modules[name]
    weight, a, b = weight_of(base, _BASES), weight_of(first), weight_of(second)
    dropout, scale = children["lora_dropout"]._modules[name], layer.scaling[name]
    if weight is None or a is None or b is None or weight.dtype not in KERNEL_FLOATS or is_hooked(dropout):
        return layers.NOT_PLAIN
    bias = base._parameters.get("bias", NotImplemented)
    is_base_stock = type(weight) is PackedTensor and (weight.is_flipped is not False or not plan_of(base))
    if is_base_stock or (bias is not None and type(bias) not in TENSORS):
        return layers.NOT_PLAIN
    has_bias = first._parameters.get("bias", True) is not None or second._parameters.get("bias", True) is not None
    if has_bias or name in layer.lora_variant or type(scale) not in (float, int):
        return layers.VARIANT
    if not a.requires_grad and torch.is_grad_enabled() and (x.requires_grad or b.requires_grad):
        return "its first factor is frozen, so PEFT keeps less for the backward pass"

    chance = 0.0
    if type(dropout) is not nn.Identity:
        if type(dropout) is not nn.Dropout or dropout.inplace or dropout.p >= 1:
            return "its dropout is of another kind"
        chance = dropout.p if dropout.training else 0.0

    dtype, shape = x.dtype, x.shape
    rows = x.reshape(-1, shape[-1])
    if _is_any_autocast_enabled() and torch.is_autocast_enabled(device := "cuda" if x.is_cuda else "cpu"):
        dtype = torch.get_autocast_dtype(device)
        rows, bias = rows.to(dtype), None if bias is None else bias.to(dtype)
        weight = weight if type(weight) is PackedTensor else weight.to(dtype)
    elif weight.dtype is not dtype:
        return "its input and its weight have different dtypes"
    elif dtype is torch.float16 and a.dtype is not dtype:
        return "without autocast, float16 lacks the range of its adapter's dtype"
    elif x.is_cpu and dtype is torch.bfloat16 and not linear.IS_BFLOAT16_QUICK and (a.dtype != dtype or plan_of(base)):
        return "on this CPU, torch's products in bfloat16 are slow"

    kept = None
    if chance:
        is_cast = getattr(layer, "cast_input_dtype_enabled", True)
        kept = kept_by_dropout(x, chance, a.dtype if is_cast else x.dtype).reshape(rows.shape)
        scale /= 1 - chance
    if a.dtype is not dtype or b.dtype is not dtype:
        a, b = a.to(dtype), b.to(dtype)
    if type(weight) is PackedTensor:
        out = packed_lora_linear(rows, for_kernel(weight), bias, a, b, scale, kept)
    else:
        out = lora_linear(rows, weight, bias, a, b, scale, kept)
    return out if len(shape) == 2 else out.view(*shape[:-1], out.shape[1])


def _probe(layer: Any) -> bool:
    base = layers.linear_with(probes.random(5, 7), probes.random(5))
    twin = layers.stand_in(layer, base, probes.random(3, 7), probes.random(5, 3), 0.75, {})
    twin.lora_dropout[layers.PROBED] = nn.Dropout(0.25)
    x, state = probes.random(2, 4, 7).requires_grad_(), torch.get_rng_state()
    expected = probes.call(twin, x)
    torch.set_rng_state(state)
    return probes.agrees(_fused(twin, x), expected, [x, *twin.parameters()])
