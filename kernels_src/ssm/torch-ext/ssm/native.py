"""What this build can run natively."""

import torch

from ._ops import add_op_namespace_prefix, ops
from .fallback import report_fallback

DEVICE_TYPE: str | None = None  # stays None in the build that is only the reference
if hasattr(ops, "mimo_scan"):
    _has_cuda = torch._C._dispatch_has_kernel_for_dispatch_key(add_op_namespace_prefix("mimo_scan"), "CUDA")
    DEVICE_TYPE = "cuda" if _has_cuda else "cpu"


def takes(op: str, device_type: str, dtype: torch.dtype, obstacle: str | None = None) -> bool:
    """Whether the call can run natively. A native build that can't run it reports why.

    `obstacle` is the op's own reason against it, if there is one.
    """
    if DEVICE_TYPE is None:
        return False
    if device_type != DEVICE_TYPE:
        reason = f"this build is for {DEVICE_TYPE} tensors, got {device_type}; load the kernel for that device"
    elif dtype in (torch.float64, torch.complex128):
        reason = "the kernels work in single precision at most, got double; cast the model"
    elif obstacle is not None:
        reason = obstacle
    else:
        return True
    report_fallback(op, reason)
    return False
