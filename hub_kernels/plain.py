"""Whether a fused path may stand in for a module: only if calling the module would do nothing else.

These run on every call of a layer, and under `torch.compile`, so they only look at a few attributes.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    _global_backward_hooks,
    _global_backward_pre_hooks,
    _global_forward_hooks,
    _global_forward_pre_hooks,
)

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
GLOBAL_HOOKS = (_global_forward_hooks, _global_forward_pre_hooks, _global_backward_hooks, _global_backward_pre_hooks)


def is_hooked(module: nn.Module, *, backward: bool = True) -> bool:
    """Whether a call runs more than the class's `forward`. To offload weights, accelerate gives a module its own."""
    if module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__:
        return True
    if _global_forward_hooks or _global_forward_pre_hooks:
        return True
    return backward and bool(
        module._backward_hooks or module._backward_pre_hooks or _global_backward_hooks or _global_backward_pre_hooks
    )


def is_plain_tensor(weight: object) -> bool:
    """Quantised tensors are narrower, or wrap their data and scales."""
    return isinstance(weight, Tensor) and weight.dtype in _DTYPES and not hasattr(weight, "__tensor_flatten__")


def is_plain_module(module: Any, kind: type[nn.Module]) -> bool:
    """Whether its `weight` says all that a call would do. An adapter or a parametrization has another class."""
    return type(module) is kind and not is_hooked(module) and is_plain_tensor(module.weight)
