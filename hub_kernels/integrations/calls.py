"""Whether a call of a layer can run natively. If it can't, the layer runs its stock code, and `report` says why."""

import warnings
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from ..errors import FallbackWarning, KernelError
from ..ops._dispatch import kernel_for
from .plans import note_stock_call

KERNEL_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
TRACED = "it is being compiled, exported or traced"
ODD_ARGUMENTS = "the kernels don't take its arguments"
UNSKIPPABLE = "its activation has hooks, or has changed"
REFUSALS = (TypeError, ValueError)  # what an op raises for arguments that stock code may well take

# By kernel: an op of the oldest version that these adapters can use. A project may be locked to an older one.
_NEEDED = {"rowwise": "rms_norm", "gemm": "linear_cross_entropy", "attention": "decode_attention"}
_NEEDED |= {"ssm": "causal_conv1d", "delta": "gated_delta_rule"}
_failures: dict[tuple[str, torch.device], str] = {}


def native_for(layer: Any, x: Any, kernel: str = "rowwise") -> Any:
    """The kernel's package for the input `x`, or None."""
    found = obstacle_for(x) or _package_or_reason(kernel, x.device)
    if not isinstance(found, str):
        return found
    note_stock_call(layer, found)
    return None


def lack_of_build(kernel: str, device: torch.device) -> str:
    """Why there is no native build that the adapters can use on this device, or ""."""
    found = _package_or_reason(kernel, device)
    return found if isinstance(found, str) else ""


# Dynamo calls it for real, and the graph holds nothing of it.
lack_of_build._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _package_or_reason(kernel: str, device: torch.device) -> ModuleType | str:
    if _failures and (reason := _failures.get((kernel, device))):
        return reason
    try:
        package = kernel_for(kernel, device)
    except KernelError as error:
        # Not even strict mode raises: a deployment that has only the other kernels needs none of this one.
        reason = _failures[kernel, device] = f"{kernel} can't be loaded: {str(error).splitlines()[0]}"
        warnings.warn(f"{kernel} can't be loaded, so its layers run stock code: {error}", FallbackWarning, 3)
        return reason
    return _flaw_of(package, kernel) or package


def obstacle_for(x: Any) -> str:
    """Why stock code has to take this input, or "". A compiler fuses small ops itself, so it gets stock code."""
    if is_compiling() or _is_tracing():
        return TRACED
    if type(x) is not Tensor or x.dtype not in KERNEL_FLOATS or not (x.is_cuda or x.is_cpu) or x.is_nested:
        return "the input is not a plain tensor of 16 or 32 bits, on a CPU or an NVIDIA GPU"
    if _are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "it runs under torch.func or forward-mode differentiation"
    return ""


@cache
def _flaw_of(package: ModuleType, kernel: str) -> str:
    if not hasattr(package, _NEEDED[kernel]):
        return f"this version of {kernel} is too old: run `hub-kernels lock` again"
    if package._runtime.DEVICE_TYPE is None:
        return f"there is no native build of {kernel}: see hub_kernels.explain({kernel!r})"
    return ""


def is_cast_by_autocast(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether autocast is on there, with another dtype than this."""
    return torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) != dtype


def in_order(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """A call's arguments by position, or none if it leaves a gap or has others than these."""
    given = names[len(args) : len(args) + len(kwargs)]
    return (*args, *(kwargs[name] for name in given)) if kwargs.keys() == set(given) else ()
