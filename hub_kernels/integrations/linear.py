"""The adapter for `nn.Linear` on the CPU, where torch's products in bfloat16 are far from the hardware's limit."""

from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled

from .calls import native_for
from .generation import products
from .packed.tensor import PackedTensor
from .plans import Forward, Plan, note_stock_call

IS_BFLOAT16_QUICK = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
_LEAST_WEIGHTS = 2**18  # for fewer, the call costs more than it saves
_FEW_ROWS = 4  # so many go through the kernel at the speed of memory
_TENSORS = (nn.Parameter, Tensor)


def recognise(module: nn.Module) -> Plan | None:
    if type(module) is not nn.Linear or module.in_features * module.out_features < _LEAST_WEIGHTS:
        return None
    return None if type(module._parameters.get("weight")) is PackedTensor else Plan("gemm", _run, obstacle=_obstacle)


def _obstacle(linear: Any) -> str:
    weight = linear._parameters.get("weight")
    if type(weight) in _TENSORS and weight.is_cpu and weight.dtype is torch.bfloat16:
        return ""
    return "torch's product is as fast, except in bfloat16 on the CPU and in generate's graphs"


def _run(linear: Any, stock: Forward, /, input: Any) -> Any:
    if type(input) is not Tensor or not input.is_cpu or input.dtype is not torch.bfloat16 or _obstacle(linear):
        return stock(linear, input)
    if (package := native_for(linear, input, "gemm")) is None:
        return stock(linear, input)
    weight, bias = linear.weight, linear.bias
    outputs, inputs = weight.shape
    if input.shape[-1:] != (inputs,) or not (bias is None or _is_plain_bias(bias, outputs)) or _is_autocast_otherwise():
        note_stock_call(linear, "its input, its bias or autocast has another shape or dtype", "gemm")
        return stock(linear, input)
    is_few = input.numel() <= _FEW_ROWS * inputs
    if is_few and products.is_running() and package.few_rows.takes(input, weight, bias):
        return stock(linear, input)
    if IS_BFLOAT16_QUICK and not is_few:
        note_stock_call(linear, "on this CPU, torch's product is as fast for many tokens", "gemm")
        return stock(linear, input)
    rows = input.reshape(-1, inputs)
    if bias is None:
        out = package.gemm(rows, weight.T)
    else:
        out = (package.gemm(rows, weight.T, out_dtype=torch.float32) + bias).to(input.dtype)
    return out.view(*input.shape[:-1], outputs)


def _is_plain_bias(bias: Any, outputs: int) -> bool:
    return type(bias) in _TENSORS and bias.dtype is torch.bfloat16 and bias.shape == (outputs,)


def _is_autocast_otherwise() -> bool:
    return _is_any_autocast_enabled() and torch.get_autocast_dtype("cpu") is not torch.bfloat16
