"""Probes a whole block, such as a mixer, whose stock code may read any setting and call its module's helpers."""

import inspect
import math
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from .compat import undecorated
from .forwards import stock_forward
from .plans import Forward
from .probes import is_stock_code, stand_in

_NO_SETTINGS = {*vars(nn.Module()), "forward", "_old_forward", "_hf_hook", "_compiled_call_impl", "_kernel_slot"}
_verdicts: dict[tuple[object, ...], str] = {}


def stock_class(module: nn.Module) -> type | None:
    """The nearest of a module's classes that has a `forward` from one of transformers' models."""
    bases = (base for base in type(module).__mro__ if "forward" in vars(base))
    return next((base for base in bases if base.__module__.startswith("transformers.models.")), None)


def small_copy(module: nn.Module, /, **parts: Any) -> Any:
    """A stand-in with all of the module's settings, and these parts. Any other weight or child spoils a result."""
    spoilt = torch.tensor(math.nan, device="cpu")
    weights = {name: None if one is None else spoilt for name, one in (module._parameters | module._buffers).items()}
    children = {name: None if one is None else nn.Module() for name, one in module._modules.items()}
    settings = {name: spoilt if isinstance(one, Tensor) else one for name, one in _settings(module).items()}
    return stand_in(module, {"training": False} | settings | weights | children | parts)


def values(*shape: int, scale: float = 1.0) -> Tensor:
    """Random weights or inputs. `verdict` seeds them."""
    return scale * torch.randn(shape, dtype=torch.float32, device="cpu")


def verdict(kind: type, modules: list[nn.Module], probe: Callable[[Forward], tuple[Tensor, Tensor]]) -> str:
    """Why the first module, a `kind`, must keep its stock code, or "". Layers with the same settings share one run.

    Args:
        modules: the layer, and those of its children whose settings count.
        probe: gets the stock `forward`, and returns the results of that and of our formula, with a row for each token.
    """
    forward = stock_forward(kind)
    if not is_stock_code(forward):
        return "its forward has been replaced"
    helpers = (
        one for one in inspect.unwrap(forward).__globals__.values() if callable(one) and isinstance(one, Hashable)
    )
    key = (forward, *helpers, *map(_described, modules))
    if key not in _verdicts:
        _verdicts[key] = _compared(probe, _in_plain_pytorch(forward))
    return _verdicts[key]


def _compared(probe: Callable[[Forward], tuple[Tensor, Tensor]], forward: Forward) -> str:
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            stock, ours = probe(forward)
    except Exception as error:
        return f"its stock code needs more than the kernel knows of ({type(error).__name__}: {error})"
    is_same = stock.shape == ours.shape and bool(((stock - ours).norm(dim=-1) <= 2e-4 * ours.norm(dim=-1)).all())
    return "" if is_same else "its stock code computes something else than the kernel"


def _settings(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _NO_SETTINGS}


def _described(module: nn.Module) -> tuple[object, ...]:
    settings = {name: getattr(value, "__dict__", 0) or value for name, value in _settings(module).items()}
    settings.pop("layer_idx", None)
    parts = module._parameters | module._buffers | module._modules
    return stock_forward(type(module)), repr(settings), *((name, type(part)) for name, part in parts.items())


def _in_plain_pytorch(forward: Forward) -> Forward:
    """A copy of a `forward` and of its module's helpers, which calls no installed kernel and logs no lack of one."""
    home = inspect.unwrap(forward).__globals__
    names = dict(home)

    def copied(value: Any) -> Any:
        function = undecorated(value)
        if not isinstance(function, FunctionType) or function.__globals__ is not home:
            return value
        twin = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
        twin.__kwdefaults__ = function.__kwdefaults__
        return twin

    names.update({name: copied(value) for name, value in home.items()})
    plain: Forward = copied(forward)
    return plain
