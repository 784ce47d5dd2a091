"""Notices when a model no longer does what a captured step does. It is asked at each token, so its loops run in C."""

import operator
from collections.abc import Collection
from itertools import chain, repeat
from typing import Any

from torch import Tensor, nn

from hub_kernels.plain import GLOBAL_HOOKS, is_hooked

from .layers import Mamba3Block, Mamba3HeadRMSNorm, Mamba3Mixer, Mamba3MLP, Mamba3RMSNorm
from .model import Mamba3ForCausalLM, Mamba3Model

_OURS = (Mamba3ForCausalLM, Mamba3Model, Mamba3Block, Mamba3Mixer, Mamba3MLP, Mamba3RMSNorm, Mamba3HeadRMSNorm)
_WITHOUT_SWITCHES = frozenset((*_OURS, nn.Linear, nn.Embedding, nn.ModuleList))


def has_inner_hooks(model: nn.Module) -> bool:
    """The model's own hooks run around a replayed step too."""
    return any(is_hooked(module, backward=False) for module in model.modules() if module is not model)


class Watch:
    """A model without inner hooks, as it is now: its modules, its weights, and every setting of its adapters."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = modules = list(model.modules())
        self._classes = list(map(type, modules))
        self._attributes = [vars(module) for module in modules[1:]]
        self._hooks = [own[name] for own in self._attributes for name in ("_forward_hooks", "_forward_pre_hooks")]
        self._hooks += GLOBAL_HOOKS[:2]
        self._views = [view for module in modules for view in _views_of(module)]
        self._seen = list(chain.from_iterable(self._views))
        self._weights = list(model.parameters())
        self._memory = [weight.detach() for weight in self._weights]  # a graph holds only their addresses
        self._addresses = list(map(Tensor.data_ptr, self._weights))

    def is_hooked(self) -> bool:
        return any(self._hooks)

    def has_moved(self) -> bool:
        return list(map(Tensor.data_ptr, self._weights)) != self._addresses

    def has_changed(self) -> bool:
        now = list(chain.from_iterable(self._views))
        if len(now) != len(self._seen) or not all(map(operator.is_, now, self._seen)):
            return True
        has_own_forward = any(map(operator.contains, self._attributes, repeat("forward")))
        return has_own_forward or list(map(type, self._modules)) != self._classes or self.has_moved()


def _views_of(module: nn.Module) -> list[Collection[Any]]:
    """They follow the module's changes. An adapter is switched by its attributes, or in a list or dict among them."""
    if type(module) in _WITHOUT_SWITCHES:
        return [module._modules.values(), *([module._parameters.values()] if module._parameters else [])]
    tables = [vars(module), *(value for name, value in vars(module).items() if "_hooks" not in name)]
    return [table.values() if isinstance(table, dict) else table for table in tables if isinstance(table, dict | list)]
