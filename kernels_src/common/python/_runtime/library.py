"""This build's native ops."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, cast

import torch
from torch._C import _any_requires_grad, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from .._ops import add_op_namespace_prefix, ops
from .tracing import Function

ExampleCall = tuple[str, tuple[Any, ...], dict[str, Any]]  # the name of a function of the package, and its arguments

_BACKEND = add_op_namespace_prefix("").split("_")[-2]  # a namespace is _NAME_BACKEND_HASH
DEVICE_TYPE = None if _BACKEND == "universal" else _BACKEND  # None in the build that is only the reference

# The stable ABI drops the cause of a failed allocation, and can only raise RuntimeError. See Call in torch/glue.h.
_FAILED_ALLOCATION = re.compile(r"failed to allocate (\d+) bytes on (cpu|cuda:\d+)")
_NO_MEMORY = re.compile(r"std::bad_alloc|can't allocate memory|CUDA error while .*: out of memory")
# Batch-size finders look for these words, which are torch's own.
_SHORTAGE = "CUDA out of memory." if DEVICE_TYPE == "cuda" else "DefaultCPUAllocator: can't allocate memory."

# `register_fake` asks for its caller's module. Without this entry, `inspect` goes through all that are loaded.
inspect.modulesbyfile[__file__] = __name__


def native_op(fake: Function) -> Function:
    """Turns a function that makes empty results into the native op of its name, and traces that op with it.

    A leading underscore is not part of the name.
    """
    if DEVICE_TYPE is None:
        return cast(Function, _missing)
    op = getattr(ops, fake.__name__.removeprefix("_")).default
    op._unguarded, op._op = op._op, _guarded(op._op)  # here, so that it holds in compiled and exported graphs too
    torch.library.register_fake(op, fake)
    return cast(Function, op)


def _missing(*arguments: object) -> NoReturn:
    raise RuntimeError("this build is only the reference, and has no native ops")


class _WithoutBackward(torch.autograd.Function):
    """Export keeps a node's native ops and drops its backward pass. Torch would then leave their gradients out."""

    @staticmethod
    def forward(ctx: Any, op: Callable[..., Any], *arguments: Any) -> Any:
        return op(*arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        raise RuntimeError(
            "expected no backward pass through a native kernel of an exported program, which has no gradient; "
            "run it under torch.no_grad(), or export the model after hub_kernels.disable(model)"
        )


def _guarded(op: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        if is_grad_enabled() and _any_requires_grad(*arguments):
            return _WithoutBackward.apply(partial(call, **keywords), *arguments)
        try:
            return op(*arguments, **keywords)
        except RuntimeError as error:
            _raise_if_shortage(error)
            raise

    return call


def without_gradients(op: Any) -> Callable[[tuple[Any, ...]], Any]:
    """A quicker way to call a native op on a tuple of arguments, for a caller who knows that none needs a gradient."""
    unguarded = getattr(op, "_unguarded", op)

    def call(arguments: tuple[Any, ...]) -> Any:
        if is_dynamo_compiling():
            return op(*arguments)
        try:
            return unguarded(*arguments)
        except RuntimeError as error:
            _raise_if_shortage(error)
            raise

    return call


def _raise_if_shortage(error: RuntimeError) -> None:
    if not isinstance(error, torch.OutOfMemoryError) and _ran_out_of_memory(error):
        raise torch.OutOfMemoryError(f"{_SHORTAGE} The kernel said: {error}. Use a smaller batch") from None


def _ran_out_of_memory(error: RuntimeError) -> bool:
    """Repeats a failed allocation, so that torch raises the cause itself, such as an earlier fault of the device."""
    failed = _FAILED_ALLOCATION.search(str(error))
    if failed is None:
        return _NO_MEMORY.search(str(error)) is not None
    try:
        torch.empty(int(failed[1]), dtype=torch.uint8, device=failed[2])
    except RuntimeError as cause:
        if not _NO_MEMORY.search(str(cause)):
            raise cause from None
    return True  # If it fits now, that is because the call has freed its other buffers.
