"""Keeps a head's operands as they were in one call, for as long as its logits may be read."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._hooks import wrap
from .habit import Call


class Step(NamedTuple):
    """An elementwise op that has been put off."""

    op: Callable[..., Tensor]
    args: tuple[Any, ...] = ()


def logits_of(x: Tensor, weight: Tensor, bias: Tensor | None, steps: tuple[Step, ...]) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        logits = F.linear(x, weight.to(x.dtype), bias)
        for op, args in steps:
            logits = op(logits, *args)
    return logits


def is_frozen(linear: Any) -> bool:
    """Whether its weight can be watched instead of copied. FSDP frees the weight after a pass, frozen or not."""
    weight = linear.weight
    if weight.requires_grad or getattr(linear, "_is_fsdp_managed_module", False) or not weight.is_contiguous():
        return False
    return not any(count * weight.itemsize % 8 for count in (weight.shape[1], weight.storage_offset()))


class Product:
    """Until `seal`, the operands are the model's own tensors."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None, call: Call) -> None:
        self.x, self.weight, self.bias = x.detach(), weight.detach(), None if bias is None else bias.detach()
        self.call, self.is_sealed, self.is_inference = call, False, torch.is_inference_mode_enabled()
        self.checksums: Tensor | None = None
        self.parameter: Any = None  # while its memory is shared

    def seal(self, parameter: Tensor, watches: bool) -> None:
        """Make it outlast the forward pass. Autocast's cast of the weight is a copy already."""
        self.x, self.bias, self.is_sealed = self.x.clone(), None if self.bias is None else self.bias.clone(), True
        if watches:
            _install_hooks()
            self.weight, self.parameter = parameter.detach(), parameter
            self.checksums, _watching[id(self)] = _checksums(self.weight), self
        elif self.weight.dtype is parameter.dtype:
            self.weight = self.weight.clone()

    def copy_weight(self) -> None:
        del _watching[id(self)]
        if self.weight.untyped_storage().nbytes():
            self.weight, self.parameter = self.weight.clone(), None

    def compute(self, steps: tuple[Step, ...]) -> Tensor:
        if self.checksums is not None and not (
            self.weight.untyped_storage().nbytes() and torch.equal(self.checksums, _checksums(self.weight))
        ):
            raise RuntimeError(
                "expected a frozen head to keep its weights until these logits are read, got other weights; "
                "take outputs.logits.clone() before changing them"
            )
        self.call.was_read = True
        with torch.inference_mode(self.is_inference):
            return logits_of(self.x, self.weight, self.bias, steps)


def _checksums(weight: Tensor) -> Tensor:
    """Of each row's bits. A tensor's version would miss a change through `.data`."""
    return weight.view(torch.int64).sum(1)


_watching: WeakValueDictionary[int, Product] = WeakValueDictionary()


def _copy_weights(is_in_danger: Callable[[Tensor], bool]) -> None:
    for reference in _watching.valuerefs():
        if (product := reference()) is not None and is_in_danger(product.parameter):
            product.copy_weight()


def _before_step(*_: Any) -> None:
    if not torch.compiler.is_compiling():
        _copy_weights(lambda parameter: parameter.grad is not None)


def _load(original: Callable[..., None], module: nn.Module, state: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
    if prefix + "weight" in state:
        _copy_weights(lambda parameter: parameter is module._parameters.get("weight"))
    original(module, state, prefix, *args, **kwargs)


@cache
def _install_hooks() -> None:
    """A hook on the head itself would be saved with the model, and would miss a tied embedding."""
    register_optimizer_step_pre_hook(_before_step)
    wrap(nn.Module, "_load_from_state_dict", _load)
