"""Sends a call of an op to its kernel's package for a device."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._loading import load

Op = TypeVar("Op", bound=Callable[..., Any])

_kernels: dict[tuple[str, torch.device], ModuleType] = {}
# Dynamo reads a dict once per trace and guards on its keys, so a load would recompile. Attributes have neither fault.
_traced = ModuleType("hub_kernels.ops._traced")


def forwarded(kernel: str) -> Callable[[Op], Op]:
    """Gives a signature its body: a call of that function in the package for the device of its first argument.

    Each build has its own copy of a named tuple's class. In a result, the signature's module lends its own.
    """

    def decorate(signature: Op) -> Op:
        op, first, home = signature.__name__, signature.__code__.co_varnames[0], sys.modules[signature.__module__]
        wanted = "PackedWeight" if "codes" in getattr(signature.__annotations__[first], "_fields", ()) else "tensor"

        def call(*args: Any, **kwargs: Any) -> Any:
            tensor = args[0] if args else kwargs.get(first)
            if not isinstance(tensor, Tensor):
                tensor = getattr(tensor, "codes", tensor) if wanted == "PackedWeight" else tensor
                if not isinstance(tensor, Tensor):
                    raise TypeError(f"expected {first} as a {wanted}, got {type(tensor).__name__}")
            # After an op on large tensors the caches are cold, and one more Python call costs 2 us.
            package = not is_dynamo_compiling() and _kernels.get((kernel, tensor.device))
            result = getattr(package or kernel_for(kernel, tensor.device), op)(*args, **kwargs)
            if isinstance(result, tuple):
                return tuple(
                    getattr(home, type(one).__name__)(*one) if isinstance(one, tuple) else one for one in result
                )
            return result

        # Dynamo keeps its graphs, and its limit on them, with a function's code. So each op gets a copy.
        call.__code__ = call.__code__.replace(co_name=op, co_qualname=op)
        return cast(Op, functools.wraps(signature)(call))

    return decorate


def kernel_for(name: str, device: torch.device) -> ModuleType:
    if is_dynamo_compiling():
        return getattr(_traced, _load_while_tracing(name, device))
    return _kernels.get((name, device)) or _load(name, device)


def _load(name: str, device: torch.device) -> ModuleType:
    _kernels[name, device] = kernel = load(name, device)
    return kernel


def _load_while_tracing(name: str, device: torch.device) -> str:
    attribute = f"{name}_{device.type}_{device.index}".replace("-", "_")
    setattr(_traced, attribute, _kernels.get((name, device)) or _load(name, device))
    return attribute


# What `torch.compiler.assume_constant_result` does, without its slow import of Dynamo: the tracer calls the function
# for real, and the graph holds nothing of it.
_load_while_tracing._dynamo_marked_constant = True  # type: ignore[attr-defined]
