"""The adapter that swaps a model's `nn.LayerNorm`s.

A module changes its class in place. So its parameters, hooks and names stay, and whoever holds it sees the swap.
"""

import copy
from types import MethodType
from typing import Any, Self

from torch import Tensor, nn

from ..ops import layer_norm
from ..plain import is_plain_tensor
from ._hooks import alive

_ever_enabled = False


class LayerNorm(nn.LayerNorm):
    """It has torch's name, because libraries pick layers for initialisation and weight decay by that."""

    # Wrappers such as FSDP derive a class from a module's own. Those can't be swapped back, and clear this instead.
    _swapped = True

    def forward(self, input: Tensor) -> Tensor:
        axes = len(self.normalized_shape)
        if not (self._swapped and isinstance(input, Tensor) and _ends_with(input, self.normalized_shape)):
            return super().forward(input)  # for nested tensors and torch.fx, and to explain a wrong shape
        weight: Tensor | None = self.weight
        if weight is not None and not is_plain_tensor(weight):
            return super().forward(input)  # a quantised or distributed weight knows torch's op alone
        if axes == 1:
            return layer_norm(input, weight, self.bias, float(self.eps))
        weight, bias = (None if one is None else one.flatten() for one in (weight, self.bias))
        return layer_norm(input.flatten(-axes), weight, bias, float(self.eps)).unflatten(-1, self.normalized_shape)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled model must load where this package is absent, so it comes back with torch's class.
        return nn.LayerNorm, (self.normalized_shape, self.eps, False), self.__getstate__()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(nn.Module.__getstate__(self), memo))
        return twin


def enable(model: nn.Module | None) -> None:
    """Subclasses of `nn.LayerNorm` may compute something else, and are left alone."""
    global _ever_enabled
    if model is None:
        raise ValueError(
            "expected a model with the kernel 'rowwise', which swaps one model's layer norms, got None; "
            "call enable(model, kernels=['rowwise'])"
        )
    _ever_enabled = True
    for module in model.modules():
        if type(module) is nn.LayerNorm:
            _change_class(module, LayerNorm)
        if isinstance(module, LayerNorm):
            vars(module).pop("_swapped", None)


def disable(model: nn.Module | None) -> None:
    if not _ever_enabled:
        return
    for module in alive(LayerNorm) if model is None else model.modules():
        if type(module) is LayerNorm:
            _change_class(module, nn.LayerNorm)
        elif isinstance(module, LayerNorm):
            module._swapped = False


def _change_class(module: nn.Module, kind: type[nn.LayerNorm]) -> None:
    former = type(module).forward
    module.__class__ = kind
    # With a device map, accelerate has put the module's bound method aside, and calls that.
    for name, value in vars(module).items():
        if isinstance(value, MethodType) and value.__func__ is former and value.__self__ is module:
            vars(module)[name] = MethodType(kind.forward, module)


def _ends_with(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    return not tensor.is_nested and len(shape) > 0 and tensor.shape[-len(shape) :] == shape
