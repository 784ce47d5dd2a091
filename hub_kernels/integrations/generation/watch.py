"""Notices when a model no longer does what a captured step does, and when a step can't stand for it at all."""

import inspect
import operator
import re
import sys
from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ...plain import GLOBAL_HOOKS
from ..forwards import stock_forward
from ..packed.pieces import parts_of
from ..packed.tensor import PackedTensor, held_by
from ..probes import helpers_of

_TRUSTED = frozenset({"torch", "transformers", "peft", "kernels", "hub_kernels", *sys.stdlib_module_names})
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_VALUES = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size})
# What a module has that no forward pass depends on.
_IDLE = frozenset(vars(nn.Module())) - {"_modules", "_parameters", "_buffers"} | {"_require_grads_hooks"}
_RANDOM = re.compile("^p$|drop|jitter|noise")  # the names of settings that make a module in training mode random
_LAYOUT = (Tensor.data_ptr, operator.attrgetter("dtype"), Tensor.size, Tensor.stride)


class Watch:
    """A model as it is now: its modules, settings, hooks and code, and where its weights lie.

    The outermost module's own hooks don't count, since they run around a replayed step too. `has_changed` is asked at
    each token, so its loops run in C.
    """

    def __init__(self, model: nn.Module) -> None:
        self._modules = modules = list(model.modules())
        self._classes = list(map(type, modules))
        own = vars(model)
        self._hook_tables = hooks = [
            *(vars(module)[name] for module in modules[1:] for name in _HOOKS),
            *GLOBAL_HOOKS[:2],
        ]
        configs = {
            id(one): one for module in modules if isinstance(one := vars(module).get("config"), PreTrainedConfig)
        }
        tables = [vars(one) for one in (*modules[1:], *configs.values())]
        self._views = [*_views_in(own), *(view for table in tables for view in (table.values(), *_views_in(table)))]
        self._hooks = [hook for table in hooks for hook in table.values()]
        self._views += [table.values() for table in hooks]
        self._seen = list(chain.from_iterable(self._views))  # which ends with the hooks

        code = [(vars(model), name, one) for name, one in own.items() if type(one) in _VALUES]
        code += [entry for kind in dict.fromkeys(self._classes) for entry in _code_of(kind)]
        self._homes, self._names, self._named = map(list, zip(*code, strict=True))
        self.tensors = [part for one in self._seen if isinstance(one, Tensor) for part in _parts_of(one)]
        self._plain = [
            one for one in self.tensors if type(one) in (Tensor, nn.Parameter) and one.layout == torch.strided
        ]
        self._memory = list(map(Tensor.detach, self._plain))  # A graph holds only their addresses.
        self._layouts = self._read_layouts()

    def _read_layouts(self) -> list[list[Any]]:
        return [list(map(read, self._plain)) for read in _LAYOUT]

    def has_moved(self) -> bool:
        return list(map(Tensor.data_ptr, self._plain)) != self._layouts[0]

    def has_other_hooks(self) -> bool:
        """A quick part of `has_changed`."""
        return sum(map(len, self._hook_tables)) != len(self._hooks)

    def has_changed(self) -> bool:
        now = list(chain.from_iterable(self._views))
        if len(now) != len(self._seen) or not all(map(operator.is_, now, self._seen)):
            return True
        try:
            if not all(map(operator.is_, map(operator.getitem, self._homes, self._names), self._named)):
                return True
        except KeyError:
            return True
        return list(map(type, self._modules)) != self._classes or self._read_layouts() != self._layouts

    def fingerprint(self) -> list[Any]:
        """Equal to a later watch's if the same graph serves. Unlike the watch, it keeps no weight alive."""
        others = chain(self._seen[: len(self._seen) - len(self._hooks)], self._named)
        hooks = set(map(_mark, self._hooks))  # A trainer adds the same one again after each rollout.
        return [[one if type(one) in _VALUES else _mark(one) for one in others], hooks, self._classes, *self._layouts]

    def obstacle(self, device: torch.device) -> str:
        """Why a graph can't stand for this model's Python, or ""."""
        if any(GLOBAL_HOOKS[:2]):
            return "there are hooks on all modules"
        for module in self._modules[1:]:
            name = type(module).__name__
            if "forward" in vars(module):
                return f"a {name} has been given another forward, as with a device map"
            if module._compiled_call_impl is not None:
                return f"a {name} is compiled"
            if any(_is_foreign(hook) for hooks in _HOOKS for hook in getattr(module, hooks).values()):
                return f"a {name} has hooks"
            if any(map(_is_foreign, filter(callable, vars(module).values()))):
                return f"a {name} calls a function that is not transformers' own"
            if module.training and any(
                type(one) is float and one and _RANDOM.search(key) for key, one in vars(module).items()
            ):
                return f"a {name} is in training mode, and draws random numbers"
        for name, one in zip(self._names, self._named, strict=True):
            if callable(one) and _is_foreign(one):
                return f"it runs {getattr(one, '__qualname__', name)}, which is patched or is not transformers' own"
        if len(self._plain) < len(self.tensors):
            return "it has quantised or distributed tensors"
        return "" if all(one.device == device for one in self._plain) else "its tensors are not all on one device"


def _parts_of(tensor: Tensor) -> list[Tensor]:
    return list(parts_of(held_by(tensor)).values()) if type(tensor) is PackedTensor else [tensor]


def _views_in(table: dict[str, Any]) -> Iterator[Collection[Any]]:
    """They follow the changes. An adapter is switched by its attributes, or in a list or dict among them."""
    for name, one in table.items():
        if name not in _IDLE and isinstance(one, dict | list | set):
            yield one.values() if isinstance(one, dict) else one


def _code_of(kind: type) -> Iterator[tuple[Any, str, Any]]:
    """A class's `forward` and what that calls by name, with the tables that hold them."""
    home = next(vars(base) for base in kind.__mro__ if "forward" in vars(base))
    yield home, "forward", home["forward"]
    if inspect.isfunction(inspect.unwrap(forward := stock_forward(kind))):
        yield from helpers_of(forward, kind)


def _inner(function: Any) -> Any:
    return function.func if isinstance(function, partial) else getattr(function, "__func__", function)


def _mark(one: Any) -> Any:
    if isinstance(one, dict | list | set | nn.Module | Tensor):  # What they hold has marks of its own.
        return None
    if isinstance(one, str):
        return str(one)
    if type(one) is tuple:
        return [part if type(part) in _VALUES else _mark(part) for part in one]
    return getattr(_inner(one), "__code__", None) or id(one)


def _is_foreign(function: Any) -> bool:
    """Such code may count calls or log them, which no graph repeats."""
    function = _inner(function)
    home = function.__globals__.get("__name__") if inspect.isfunction(function) else type(function).__module__
    if str(home).partition(".")[0] not in _TRUSTED:
        return True
    return hasattr(function, "__wrapped__") and _is_foreign(function.__wrapped__)
