"""Argument checks, and the memory that spares a call those that an equal one has passed."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .tracing import Function

KERNEL_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
FLOATS = (*KERNEL_FLOATS, torch.float64)

Shape = Sequence[int | str]  # an axis that is given by name may have any size

_TENSORS = frozenset({Tensor, torch.nn.Parameter})
_CONSTANTS = frozenset({bool, int, float, str, torch.dtype})
_MOST_SIGNATURES = 512


def checked_once(check: Function) -> Function:
    """Remembers what a function returned, by its tensors' shapes, dtypes, devices and layouts and its other arguments.

    So it may read nothing else: no strides, values or `requires_grad`. Arguments are passed by position.
    """
    results: dict[tuple[Any, ...], Any] = {}

    def checked(*arguments: Any) -> Any:
        if is_dynamo_compiling():
            return check(*arguments)
        try:
            signature = _signature(arguments)
            return results[signature]
        except KeyError:
            pass
        except (TypeError, RuntimeError):  # a nested tensor has no shape
            signature = ()
        result = check(*arguments)
        if signature:
            if len(results) >= _MOST_SIGNATURES:
                results.clear()
            results[signature] = result
        return result

    return cast(Function, checked)


def _signature(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    signature: list[Any] = []
    for one in arguments:
        kind = type(one)
        if one is None:
            signature.append(None)
        elif kind in _TENSORS:
            signature += one.shape, one.dtype, one.device, one.layout
        elif kind in _CONSTANTS:
            signature += kind, one  # with its type, since 1 == 1.0
        elif isinstance(one, tuple):
            signature += kind, _signature(one)
        else:
            raise TypeError("it may change, or must not be kept alive")
    return tuple(signature)


def check_tensor(name: str, tensor: Any, shape: Shape | None, first: Tensor | None = None, advice: str = "") -> None:
    """A shape of None allows any. The device must be that of the op's `first` operand."""
    if not isinstance(tensor, Tensor):
        shown = "" if shape is None else f" {show(shape)}"
        raise TypeError(f"expected {name} as a tensor{shown}, got {type(tensor).__name__}")
    if shape is not None and (
        tensor.dim() != len(shape)
        or any(not isinstance(wanted, str) and wanted != size for wanted, size in zip(shape, tensor.shape, strict=True))
    ):
        advice = advice or "reshape or expand it"
        raise ValueError(f"expected {name} of shape {show(shape)}, got {show(tensor.shape)}; {advice}")
    if first is not None and tensor.device != first.device:
        raise ValueError(f"expected {name} on {first.device}, got {tensor.device}; move it there")


def check_dtype(name: str, tensor: Tensor, dtypes: Sequence[torch.dtype], advice: str = "cast it") -> None:
    if tensor.dtype not in dtypes:
        raise TypeError(f"expected {name} in {show_dtypes(dtypes)}, got {tensor.dtype}; {advice}")


def check_floats(name: str, tensor: Any, shape: Shape | None, first: Tensor | None = None, advice: str = "") -> None:
    """As `check_tensor`, for a tensor in any floating-point dtype."""
    check_tensor(name, tensor, shape, first, advice)
    check_dtype(name, tensor, FLOATS)


def show(shape: Shape) -> str:
    return f"[{', '.join(str(size) for size in shape)}]"


def show_dtypes(dtypes: Sequence[torch.dtype]) -> str:
    *others, last = [str(dtype).removeprefix("torch.") for dtype in dict.fromkeys(dtypes)]
    return f"{', '.join(others)} or {last}" if others else last
