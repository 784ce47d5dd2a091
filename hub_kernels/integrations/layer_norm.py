"""The adapter for `nn.LayerNorm`."""

from typing import Any

from torch import Tensor, nn

from ..ops import layer_norm
from ..plain import is_plain_tensor
from .forwards import stock_forward
from .plans import Forward, Plan, note_stock_call


def recognise(module: nn.Module) -> Plan | None:
    if not isinstance(module, nn.LayerNorm):
        return None
    if stock_forward(type(module)) is not stock_forward(nn.LayerNorm):
        return Plan("rowwise", reason="its class has a forward of its own")
    return Plan("rowwise", _run)


def _run(norm: Any, stock: Forward, input: Tensor) -> Any:
    shape = norm.normalized_shape
    if not (isinstance(input, Tensor) and _ends_with(input, shape)):
        note_stock_call(norm, "the input is not a dense tensor of its shape")
        return stock(norm, input)
    weight: Tensor | None = norm.weight
    if weight is not None and not is_plain_tensor(weight):
        note_stock_call(norm, "the weight is quantised or distributed")
        return stock(norm, input)
    if len(shape) == 1:
        return layer_norm(input, weight, norm.bias, float(norm.eps))
    weight, bias = (None if one is None else one.flatten() for one in (weight, norm.bias))
    return layer_norm(input.flatten(-len(shape)), weight, bias, float(norm.eps)).unflatten(-1, shape)


def _ends_with(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    return not tensor.is_nested and len(shape) > 0 and tensor.shape[-len(shape) :] == shape
