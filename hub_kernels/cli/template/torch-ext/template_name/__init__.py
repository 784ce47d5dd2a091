"""The kernel's Python API. Import only torch, the standard library and, relatively, this package."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ._ops import add_op_namespace_prefix, ops  # The builder writes _ops.py.

__all__ = ["example_calls", "scale", "set_fallback_handler"]

_OP = add_op_namespace_prefix("scale")
_NATIVE_DEVICE = None  # Where nothing can be built, this package is loaded with no ops, as its own reference.
_handlers: list[Callable[[str, str], None]] = [lambda op, why: warnings.warn(f"{op}: {why}", stacklevel=4)]


def scale(x: Tensor, factor: float) -> Tensor:
    """`x * factor`."""
    if x.device.type == _NATIVE_DEVICE and x.dtype == torch.float32:
        return ops.scale(x, factor)
    if _NATIVE_DEVICE is not None:
        _report_fallback("scale", f"this build takes float32 on {_NATIVE_DEVICE}, got {x.dtype} on {x.device.type}")
    return x * factor


def set_fallback_handler(handler: Callable[[str, str], None]) -> None:
    """The loader passes `handler(op, reason)`, to hear of each call that a native build cannot take."""
    _handlers[0] = handler


def example_calls(device: torch.device) -> Iterator[tuple[str, tuple[Any, ...], dict[str, Any]]]:
    """What `hub-kernels verify` runs both natively and on the reference."""
    yield "scale", (torch.randn(3, 1001, device=device), 1.5), {}


def _report_fallback(op: str, reason: str) -> None:
    _handlers[0](op, reason)


# Under torch.compile, the report is made while tracing and stays out of the graph.
_report_fallback._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _keep_factor(ctx: Any, inputs: tuple[Tensor, float], output: Tensor) -> None:
    ctx.factor = inputs[1]


if hasattr(ops, "scale"):
    _NATIVE_DEVICE = "cuda" if torch._C._dispatch_has_kernel_for_dispatch_key(_OP, "CUDA") else "cpu"
    torch.library.register_fake(_OP, lambda x, factor: x.new_empty(x.shape))
    torch.library.register_autograd(_OP, lambda ctx, grad: (scale(grad, ctx.factor), None), setup_context=_keep_factor)
