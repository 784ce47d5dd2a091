"""Whether tensors are being traced or transformed. Torch has no public way to ask most of this."""

import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])


def constant_while_tracing(function: Function) -> Function:
    """Dynamo calls the function for real, and the graph holds only its result.

    This is `torch.compiler.assume_constant_result`, without its slow import of Dynamo.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_while_tracing
def is_exporting() -> bool:
    """Asked for real, since some releases of Dynamo answer yes under `torch.compile` too."""
    return torch.compiler.is_exporting()


def set_apart(package: str) -> None:
    """Makes the code of a package's functions unequal to that of their copies in other packages.

    Dynamo caches code by equality, which ignores the file. A restarted trace fails if it gets another copy's code.
    """

    def stamped(code: CodeType) -> CodeType:
        constants = [stamped(one) if isinstance(one, CodeType) else one for one in code.co_consts]
        return code.replace(co_consts=(*constants, __name__))

    for module in [module for name, module in list(sys.modules.items()) if name.startswith(f"{package}.")]:
        for function in vars(module).values():
            if isinstance(function, FunctionType) and function.__globals__ is vars(module):
                function.__code__ = stamped(function.__code__)


def is_transformed() -> bool:
    """Whether a transform of `torch.func`, or forward-mode differentiation, is under way."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_batch_of_gradients(grad: Tensor | None) -> bool:
    """As from `torch.autograd.grad(is_grads_batched=True)`, whose batching is older than `torch.func`."""
    return grad is not None and _functorch.is_legacy_batchedtensor(grad)


def read_values(tensor: Tensor) -> Any:
    """`tensor.tolist()`, which waits for the device. None if it is being traced, captured or mapped over."""
    if torch.compiler.is_compiling() or tensor.is_meta or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    while _functorch.is_gradtrackingtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    if _functorch.is_functorch_wrapped_tensor(tensor) or type(tensor) is not Tensor:
        return None
    with torch._C._DisableFuncTorch():
        return tensor.tolist()
