"""Gives an op the package of its kernel for a device."""

from types import ModuleType

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

_kernels: dict[tuple[str, torch.device], ModuleType] = {}
# Dynamo reads a dict once per trace and guards on its keys, so a load would recompile. Attributes have neither fault.
_traced = ModuleType("hub_kernels.ops._traced")


def kernel_of(name: str, argument: str, tensor: Tensor) -> ModuleType:
    """The package for the device of an op's first tensor, which errors call `argument`."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected {argument} as a tensor, got {type(tensor).__name__}")
    # After an op on large tensors the caches are cold, and one more Python call costs 2 us.
    loaded = not is_dynamo_compiling() and _kernels.get((name, tensor.device))
    return loaded or kernel_for(name, tensor.device)


def kernel_for(name: str, device: torch.device) -> ModuleType:
    if is_dynamo_compiling():
        return getattr(_traced, _load_while_tracing(name, device))
    return _kernels.get((name, device)) or _load(name, device)


def _load(name: str, device: torch.device) -> ModuleType:
    from ..loader import get_kernel

    _kernels[name, device] = kernel = get_kernel(name, device=device)
    return kernel


def _load_while_tracing(name: str, device: torch.device) -> str:
    attribute = f"{name}_{device.type}_{device.index}".replace("-", "_")
    setattr(_traced, attribute, _kernels.get((name, device)) or _load(name, device))
    return attribute


# What `torch.compiler.assume_constant_result` does, without its slow import of Dynamo: the tracer calls the function
# for real, and the graph holds nothing of it.
_load_while_tracing._dynamo_marked_constant = True  # type: ignore[attr-defined]
