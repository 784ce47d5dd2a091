"""What this build can run natively, and the shapes of its ops' results for tracing."""

import torch
from torch import Tensor

from ._ops import add_op_namespace_prefix, ops
from .fallback import report_fallback

_DTYPES = {"cpu": (torch.bfloat16, torch.float16, torch.float32), "cuda": (torch.bfloat16, torch.float16)}

DEVICE_TYPE: str | None = None  # stays None in the build that is only the reference
if hasattr(ops, "product"):
    _has_cuda = torch._C._dispatch_has_kernel_for_dispatch_key(add_op_namespace_prefix("product"), "CUDA")
    DEVICE_TYPE = "cuda" if _has_cuda else "cpu"


def takes(op: str, first: Tensor, second: Tensor) -> bool:
    """Whether a call with these two factors runs natively. A native build reports why not, unless one is empty."""
    if DEVICE_TYPE is None or first.numel() == 0 or second.numel() == 0:
        return False
    if first.device.type != DEVICE_TYPE:
        reason = f"this build is for {DEVICE_TYPE} tensors, got {first.device.type}; load the kernel for that device"
    elif first.dtype not in _DTYPES[DEVICE_TYPE]:
        reason = f"the {DEVICE_TYPE} kernels don't take {first.dtype}; cast the operands to torch.bfloat16"
    else:
        return True
    report_fallback(op, reason)
    return False


def _product(a: Tensor, b: Tensor, alpha: float, sigmoid: bool, to_float: bool) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1], dtype=torch.float32 if to_float else a.dtype)


def _product_into(*_: object) -> None:
    return None


def _bce_forward(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape[0], dtype=torch.float32)


def _grad_x(x: Tensor, wanted: object) -> Tensor:
    return x.new_empty(x.shape[0] if wanted else 0, x.shape[1], dtype=torch.float32)


def _bce_backward(
    x: Tensor, weight: Tensor, positives: Tensor, bias: Tensor | None, *rest: object
) -> tuple[Tensor, Tensor, Tensor]:
    *_, want_x, want_weight, want_bias = rest
    labels, width = weight.shape
    grad_bias = x.new_empty(labels if want_bias else 0, dtype=torch.float32 if bias is None else bias.dtype)
    return _grad_x(x, want_x), x.new_empty(labels if want_weight else 0, width), grad_bias


def _bce_step(x: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    return _bce_forward(x), _grad_x(x, rest[-1])


if DEVICE_TYPE is not None:
    for _fake in (_product, _product_into, _bce_forward, _bce_backward, _bce_step):
        torch.library.register_fake(add_op_namespace_prefix(_fake.__name__.removeprefix("_")), _fake)
