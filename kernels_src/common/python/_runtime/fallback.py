"""Whether a call runs natively, and the report of each that a native build hands to the reference."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .checks import show_dtypes
from .library import DEVICE_TYPE
from .tracing import constant_while_tracing, is_transformed

Obstacle = str | None  # why the kernels can't take a call, or None if they can
NO_WORK = "there is nothing to compute"  # the one obstacle that is not worth a report


def _warn(op: str, reason: str) -> None:
    warnings.warn(f"{op} runs in plain PyTorch: {reason}", stacklevel=5)


_handlers: list[Callable[[str, str], None]] = [_warn]


def set_fallback_handler(handler: Callable[[str, str], None]) -> None:
    """Call `handler(op, reason)` for each such call, instead of warning. It may raise to forbid the call."""
    _handlers[0] = handler


@constant_while_tracing
def report_fallback(op: str, reason: str) -> None:
    if DEVICE_TYPE is not None:
        _handlers[0](op, reason)


def obstacle_to(dtypes: Sequence[torch.dtype] | None, first: Tensor, *others: Tensor | None) -> Obstacle:
    """What keeps operands from any kernel. `dtypes` are those that the first may have; None allows all."""
    if DEVICE_TYPE is None or first.device.type != DEVICE_TYPE:
        return f"this build is for {DEVICE_TYPE} tensors, got {first.device.type}; load the kernel for that device"
    if dtypes is not None and first.dtype not in dtypes:
        return f"the {DEVICE_TYPE} kernels take {show_dtypes(dtypes)}, got {first.dtype}; cast the model"
    if not all(tensor is None or _is_dense(tensor) for tensor in (first, *others)):
        return "the kernels take dense tensors, not sparse, nested, quantised or distributed ones"
    return None


def _is_dense(tensor: Tensor) -> bool:
    """The pending result of a collective is a wrapper too, but it hands any op the tensor inside."""
    is_wrapper = hasattr(tensor, "__tensor_flatten__") and not hasattr(tensor, "trigger_wait")
    return tensor.layout == torch.strided and not tensor.is_nested and not is_wrapper


def runs_natively(op: str, obstacle: Obstacle) -> bool:
    """Whether to call the kernels. If not, a native build reports why, and the op calls its reference."""
    if obstacle is None:
        if not is_transformed():
            return True
        obstacle = "the kernels have no rules for torch.func's transforms or for forward-mode derivatives"
    if obstacle != NO_WORK:
        report_fallback(op, obstacle)
    return False
