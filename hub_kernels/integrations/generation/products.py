"""Runs the linear layers of a captured step on the kernel for few rows. Those that read one input share a launch."""

from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from ..calls import is_cast_by_autocast

_Input = tuple[int, int, int]  # its address, size and version


def is_running() -> bool:
    return bool(torch._C._len_torch_function_stack()) and Products in map(type, _get_current_function_mode_stack())


class Products(TorchFunctionMode):
    """The step runs under it twice. The first time shows which layers have the same input, and `plan` groups them.

    Args:
        kernel: the module `few_rows` of the gemm kernel.
    """

    def __init__(self, kernel: Any) -> None:
        super().__init__()
        self._kernel = kernel
        self._inputs: list[Tensor] = []  # kept alive, so that an address stands for one tensor
        self._readers: defaultdict[_Input, list[Any]] = defaultdict(list)
        self._followers: dict[int, list[Any]] = {}  # by the first layer's weight
        self._ready: dict[tuple[Any, ...], Tensor] = {}

    def plan(self) -> None:
        size = self._kernel.MOST_LAYERS
        for layers in self._readers.values():
            for first in range(0, len(layers), size):
                self._followers[id(layers[first][0])] = layers[first + 1 : first + size]
        self._inputs.clear()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and not kwargs and self._takes(*args):
            return self._linear(*args)
        return function(*args, **kwargs or {})

    def _takes(self, x: Any, weight: Any, bias: Any = None) -> bool:
        if not all(type(one) in (Tensor, nn.Parameter) for one in (x, weight, x if bias is None else bias)):
            return False
        return not is_cast_by_autocast(x.device, x.dtype) and self._kernel.takes(x, weight, bias)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        layers = [(weight, bias)]
        is_lasting = type(weight) is nn.Parameter and type(bias) is not Tensor
        if not is_lasting or not x.is_contiguous() or x.is_inference():
            return self._kernel.linears(x, layers)[0]
        source = x.data_ptr(), x.numel(), x._version
        if (out := self._ready.pop((source, id(weight), id(bias)), None)) is not None:
            return out.view(*x.shape[:-1], -1)
        self._inputs.append(x)
        self._readers[source].append(layers[0])
        layers += [layer for layer in self._followers.get(id(weight), ()) if self._kernel.takes(x, *layer)]
        out, *others = self._kernel.linears(x, layers)
        for layer, other in zip(layers[1:], others, strict=True):
            self._ready[source, *map(id, layer)] = other
        return out
