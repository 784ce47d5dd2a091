"""Gives an op the package of its kernel for a device."""

from types import ModuleType

import torch
from torch.compiler import is_dynamo_compiling

_kernels: dict[tuple[str, torch.device], ModuleType] = {}
# Dynamo reads a dict once per trace and guards on its keys, so a load would recompile. Attributes have neither fault.
_traced = ModuleType("hub_kernels.ops._traced")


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
