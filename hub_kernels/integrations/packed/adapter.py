"""The adapter for an `nn.Linear` with a packed weight. It also tells `report` why a model was not kept packed."""

from typing import Any

from torch import Tensor, nn

from ... import ops
from ..plans import Forward, Plan
from . import loading
from .tensor import PackedTensor, for_kernel

loading.install()


def recognise(module: nn.Module) -> Plan | None:
    if "_why_not_packed" in vars(module):
        return _NOT_PACKED
    if isinstance(module, nn.Linear) and type(module._parameters.get("weight")) is PackedTensor:
        return Plan("gemm", _run, owner=nn.Linear)
    return None


def _run(linear: Any, stock: Forward, /, input: Tensor) -> Any:
    weight = linear.weight
    if type(weight) is not PackedTensor or weight.is_flipped is not False:
        return stock(linear, input)
    return ops.packed_linear(input, for_kernel(weight), linear.bias)


_NOT_PACKED = Plan("moe", needs_build=False, obstacle=lambda model: model._why_not_packed, method="from_pretrained")
