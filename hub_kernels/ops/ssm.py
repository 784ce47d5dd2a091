"""The ops of the `ssm` kernel. Each call goes to the build for its tensors' device."""

from types import ModuleType

from torch import Tensor

from ._dispatch import kernel_for


def _kernel(name: str, tensor: Tensor) -> ModuleType:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected {name} as a tensor, got {type(tensor).__name__}")
    return kernel_for("ssm", tensor.device)
