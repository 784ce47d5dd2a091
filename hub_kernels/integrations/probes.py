"""Finds out what a layer computes, by running its stock code on a stand-in with small random tensors on the CPU.

The layer's own weights are never read: they may be on a GPU, sharded, offloaded or not loaded yet.
"""

import inspect
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, partial, wraps
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ..plain import is_hooked
from .forwards import stock_forward
from .plans import Forward, Plan, note_stock_call, slot_of

_T = TypeVar("_T")
Settings = dict[str, Any]
Helper = tuple[Mapping[str, Any], str, Any]  # a class's members or a module's globals, a name, and what it stood for

NO_FORMULA = "matched none of the kernel's formulas"

_PLAIN = (type(None), bool, int, float, str, torch.Size, torch.dtype, BuiltinFunctionType, FunctionType)
_STOCK_PACKAGES = ("transformers.", "kernels.")  # the second only decorates
_Cached: Any = type(cache(id))
_LEFT_OUT = ("training", "layer_idx", "forward")


def is_stock_code(function: Any, *others: str) -> bool:
    """No probe shows all that a function does, such as its side effects. So anybody else's is always called.

    `others` are the starts of further modules' names that count as stock.
    """
    if isinstance(function, _Cached):
        function = function.__wrapped__
    while str(getattr(function, "__globals__", {}).get("__name__")).startswith(_STOCK_PACKAGES + others):
        if not hasattr(function, "__wrapped__"):
            return True
        function = function.__wrapped__
    return False


def has_stock_code(module: nn.Module) -> bool:
    kind = type(module)
    if not is_stock_code(stock_forward(kind)):
        return False
    return not any(name != "forward" and callable(getattr(kind, name, None)) for name in vars(module))


def helpers_of(function: Any, kind: type = object) -> tuple[Helper, ...]:
    """The functions that this one calls by name, also through others: its module's, and the methods of `kind`."""
    function = inspect.unwrap(function)
    homes = [*(vars(base) for base in kind.__mro__ if base not in nn.Module.__mro__), function.__globals__]
    helpers: dict[str, Helper] = {}
    names = list(function.__code__.co_names)
    for name in names:
        home: Mapping[str, Any] = next((one for one in homes if name in one), {})
        helper = home.get(name)
        if (
            name not in (*helpers, "forward")
            and callable(helper)
            and not isinstance(helper, (type, BuiltinFunctionType))
        ):
            helpers[name] = home, name, helper
            if getattr(inner := inspect.unwrap(helper), "__globals__", None) is function.__globals__:
                names += inner.__code__.co_names
    return tuple(helpers.values())


def are_stock(helpers: Sequence[Helper]) -> bool:
    return all(is_stock_code(helper, "torch.") for *_, helper in helpers)


def is_replaceable(module: nn.Module) -> bool:
    """For an adapter that runs none of the layer's code."""
    kind = type(module)
    return has_stock_code(module) and are_stock(helpers_of(stock_forward(kind), kind))


def left_stock(module: nn.Module, names: str) -> Plan | None:
    """Gives `report` a reason if the name of an unrecognised layer's class matches. No name decides what runs."""
    if not re.search(names, type(module).__name__) or type(module).__module__.startswith("hub_kernels."):
        return None
    if not is_replaceable(module):
        return Plan("rowwise", reason="its code is patched, or is not transformers' own")
    return Plan("rowwise", reason=f"it {NO_FORMULA}")


def parameters_of(module: nn.Module) -> dict[str, inspect.Parameter]:
    """Those of its `forward` that have a name."""
    _, *parameters = inspect.signature(stock_forward(type(module))).parameters.values()
    return {one.name: one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)}


def settings_of(module: nn.Module) -> Settings:
    """The attributes that a stand-in gets. Code that reads any other, such as `training` or `config`, fails."""
    named = vars(module).items()
    return {name: one for name, one in named if isinstance(one, _PLAIN) and name[0] != "_" and name not in _LEFT_OUT}


def numbers_in(settings: Settings, kind: type | tuple[type, ...]) -> list[Any]:
    return list(dict.fromkeys(one for one in settings.values() if isinstance(one, kind) and not isinstance(one, bool)))


def note_change(module: nn.Module) -> None:
    """For a call that finds other settings than were probed. The model's next call probes again."""
    note_stock_call(module, "its settings had changed")
    if slot := slot_of(module):
        slot.mark_stale()


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return {name: one for name, one in (module._parameters | module._buffers).items() if one is not None}


def is_activation(module: nn.Module) -> bool:
    is_stock = type(module).__module__ in ("transformers.activations", "torch.nn.modules.activation")
    return is_stock and not tensors_of(module) and is_stock_code(type(module).forward, "torch.")


class Activation(NamedTuple):
    """A child whose work a kernel does, as it was probed."""

    name: str
    forward: Forward
    settings: Settings
    functions: tuple[tuple[str, Hashable], ...]

    def is_skippable(self, parent: Any) -> bool:
        child = parent._modules.get(self.name)
        if child is None or type(child).forward is not self.forward or is_hooked(child):
            return False
        for name, essence in self.functions:
            if _essence(vars(child).get(name)) != essence:
                return False
        return self.settings.items() <= vars(child).items()


def _functions_of(module: nn.Module) -> tuple[tuple[str, Hashable], ...]:
    named = vars(module).items()
    return tuple((name, _essence(one)) for name, one in named if callable(one) and name[0] != "_" and name != "forward")


def _essence(function: Any) -> Hashable:
    """What a partial function or a method shares with that of a copy of its module."""
    if type(function) is partial:
        return function.func, function.args, *function.keywords.items()
    return getattr(function, "__func__", function)


def activations_of(module: nn.Module) -> tuple[Activation, ...]:
    children = ((name, child) for name, child in module.named_children() if is_activation(child))
    return tuple(
        Activation(name, type(child).forward, settings_of(child), _functions_of(child)) for name, child in children
    )


def stand_in(module: nn.Module, members: Mapping[str, Any]) -> Any:
    """An instance of the same class with the same settings, and with these in place of its tensors and children."""
    twin = object.__new__(type(module))
    nn.Module.__init__(twin)
    del twin.training
    missing = {name: None for name, one in (module._parameters | module._buffers).items() if one is None}
    vars(twin).update({**settings_of(module), **missing, **members})
    return twin


def call(twin: Any, *args: Any, **kwargs: Any) -> Any:
    return stock_forward(twin.__class__)(twin, *args, **kwargs)


def once_for_each_kind(probe: Callable[..., _T]) -> Callable[..., _T | None]:
    """Remembers `probe(module, *details)` for layers that look alike. A probe that raises has recognised nothing."""
    results: dict[Hashable, _T | None] = {}

    @wraps(probe)
    def remembered(module: nn.Module, *details: Hashable) -> _T | None:
        key = _likeness(module), details
        if key not in results:
            _generator.manual_seed(0)  # so that no answer depends on the probes before it
            try:
                results[key] = probe(module, *details)
            except Exception:
                results[key] = None
        return results[key]

    return remembered


def _likeness(module: nn.Module, depth: int = 1) -> Hashable:
    shapes = tuple((name, tuple(one.shape)) for name, one in tensors_of(module).items())
    children = tuple((name, _likeness(child, 0)) for name, child in module.named_children()) if depth else ()
    kind: type = type(module)
    forward = stock_forward(kind)
    helpers = (
        tuple(one for *_, one in helpers_of(forward, kind))
        if depth
        else _functions_of(module)
        if is_activation(module)
        else ()
    )
    return kind, forward, helpers, tuple(settings_of(module).items()), shapes, children


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32, generator=_generator)


_generator = torch.Generator()


def is_close(got: Any, expected: Tensor) -> bool:
    """Each row to within rounding, by its own scale."""
    if not isinstance(got, Tensor) or got.shape != expected.shape:
        return False
    return bool(((got - expected).abs() <= 2e-5 * expected.abs().amax(-1, keepdim=True)).all())


def agrees(got: Any, expected: Tensor, inputs: Sequence[Tensor]) -> bool:
    """In the values and in the gradients."""
    if not is_close(got, expected):
        return False
    cotangent = random(*expected.shape)
    sides = (torch.autograd.grad(one, inputs, cotangent, retain_graph=True) for one in (got, expected))
    return all(bool((a - b).norm() <= 1e-3 * b.norm()) for a, b in zip(*sides, strict=True))
