"""Wraps the `forward` of a class, so that each instance runs the plan in its slot, or else the stock code.

A wrapper stays for good. The class, its parameters and its hooks are untouched.
"""

import inspect
import itertools
from collections.abc import Callable
from functools import update_wrapper
from types import CellType, FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import nn

from .compat import cell_under_checkpointing
from .plans import Forward

_sites: WeakKeyDictionary[Forward, str] = WeakKeyDictionary()
_watchers: WeakSet[Forward] = WeakSet()
_numbers = itertools.count()


def stock_forward(kind: type) -> Forward:
    """What a plan for this class replaces. Derived classes share it, so it is the key for a cache of probes."""
    forward = _find(kind)[1]
    return forward.__wrapped__ if forward in _sites else forward  # type: ignore[attr-defined]


def wrap_forward(kind: type) -> str:
    """Returns the site: the name by which a slot picks this wrapper among those of its module's classes."""
    home, forward = _find(kind)
    if forward not in _sites:
        site = f"{kind.__name__} {next(_numbers)}"
        forward = _wrapper(forward, site)
        _sites[forward] = site
        setattr(home, "cell_contents" if isinstance(home, CellType) else "forward", forward)
    return _sites[forward]


def watch_forward(kind: type, watcher: Callable[[Forward], Forward]) -> None:
    """Put `watcher(forward)` around a class's `forward`, outside the wrapper that runs plans.

    The function that it returns must close over `forward` alone.
    """
    home = _defining(kind)
    forward = vars(home)["forward"]
    if home is not nn.Module and isinstance(forward, FunctionType) and forward not in _watchers:
        watching = watcher(forward)
        _watchers.add(watching)
        home.forward = watching  # type: ignore[attr-defined]


def rebind(module: nn.Module) -> None:
    """With a device map, accelerate has put the module's bound method aside, and calls that."""
    for name in ("_old_forward", "forward"):
        method = vars(module).get(name)
        if isinstance(method, MethodType) and method.__self__ is module:
            current = type(module).forward
            if method.__func__ in _layers(current):
                vars(module)[name] = MethodType(current, module)


def is_bypassed(module: nn.Module) -> bool:
    """Whether the instance has a `forward` of its own that shows no sign of calling that of its class."""
    own = vars(module).get("_old_forward" if "_hf_hook" in vars(module) else "forward")
    return own is not None and type(module).forward not in [getattr(one, "__func__", one) for one in _layers(own)]


def is_unwrapped(kind: type) -> bool:
    """Whether the class has since been given a `forward` that shows no sign of calling the wrapper."""
    return not any(isinstance(one, FunctionType) and one in _sites for one in _layers(_find(kind)[1]))


def _layers(function: Any) -> list[Any]:
    """A function, and all that it wraps."""
    outer: list[Any] = []
    innermost = inspect.unwrap(function, stop=outer.append)
    return [*outer, innermost]


def _find(kind: type) -> tuple[type | CellType, Forward]:
    """The function that plans replace, and what holds it."""
    home: type | CellType = _defining(kind)
    forward = vars(home)["forward"]
    while True:
        cell = forward.__closure__[0] if forward in _watchers else cell_under_checkpointing(forward)
        if cell is None:
            return home, forward
        home, forward = cell, cell.cell_contents


def _defining(kind: type) -> type:
    return next(base for base in kind.__mro__ if "forward" in vars(base))


def _wrapper(stock: Forward, site: str) -> Forward:
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        slot = self._kernel_slot
        if slot is None or slot.site != site:
            return stock(self, *args, **kwargs)
        return slot.run(self, stock, *args, **kwargs)

    # Dynamo keeps its graphs, and its limit on them, with a function's code, so each class gets a copy.
    # TorchScript reads the stock source, and looks its names up in the wrapper's globals.
    code, names = forward.__code__.replace(), getattr(stock, "__globals__", {})
    return update_wrapper(FunctionType(code, names, closure=forward.__closure__), stock)
