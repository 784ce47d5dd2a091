"""The ops: each checks its arguments and picks the way to run them."""

import torch
from torch import Tensor

from . import native, reference
from ._ops import ops
from .autograd import LayerNorm, MaskedRelu, Relu, Softmax

# In fp32 on the CPU, torch's ReLU is as fast as a copy and about 10 us cheaper to call. Ours gains from 32 MiB on,
# where malloc maps new memory for each result and we ask for huge pages. With a gradient it gains sooner, by its mask.
_LEAST_CPU_RELU = 2**23
_LEAST_TRAINED_CPU_RELU = 2**21  # on an EPYC it has 1.06 times torch's speed here, and 0.94 at half the size


def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` over the last axis, with the biased variance."""
    _check_floating(x)
    if x.ndim == 0:
        raise ValueError("expected x with at least one axis, got a scalar")
    if not isinstance(eps, (float, int)):
        raise TypeError(f"expected eps as a number, got {type(eps).__name__}")
    _check_parameter("weight", weight, x)
    _check_parameter("bias", bias, x)
    if weight is None and bias is not None:
        weight = torch.ones_like(bias)

    dtype = torch.float32 if _autocast_widens(x) else x.dtype
    if weight is not None and (weight.dtype != dtype or (bias is not None and bias.dtype != dtype)):
        # Parameters in another precision count at their own. Only the CPU's kernels read such a mix.
        wide = torch.promote_types(dtype, torch.float32)
        if wide != torch.float64 and torch.float64 in (weight.dtype, getattr(bias, "dtype", None)):
            raise TypeError(f"expected weight and bias of at most 32 bits for x in {x.dtype}, got float64; cast them")
        weight, bias = weight.to(wide), None if bias is None else bias.to(wide)
        return _layer_norm(x if x.is_cpu else x.to(wide), weight, bias, eps).to(dtype)
    return _layer_norm(x if x.dtype == dtype else x.to(dtype), weight, bias, eps)


def _layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    if not native.takes("layer_norm", x):
        return reference.layer_norm(x, weight, bias, eps)
    trained = (weight is not None and weight.requires_grad) or (bias is not None and bias.requires_grad)
    run = LayerNorm.apply if (trained or x.requires_grad) and torch.is_grad_enabled() else ops.layer_norm.default
    if bias is not None and bias is weight:
        bias = bias.view_as(bias)  # Dynamo refuses a node that gets one tensor twice
    return run(x, weight, bias, eps)


def softmax(x: Tensor) -> Tensor:
    """`exp(x) / sum(exp(x))` over the last axis."""
    _check_floating(x)
    if not native.takes("softmax", x):
        return reference.softmax(x)
    run = Softmax.apply if x.requires_grad and torch.is_grad_enabled() else ops.softmax.default
    return run(x.float() if _autocast_widens(x) else x)


def relu(x: Tensor) -> Tensor:
    """`max(x, 0)`. NaN stays NaN."""
    # This comes first because a million elements leave the caches cold, and each check then costs 0.5% of the op.
    if native.DEVICE_TYPE == "cpu" and isinstance(x, Tensor) and x.is_cpu and x.dtype is torch.float32:
        least = _LEAST_TRAINED_CPU_RELU if x.requires_grad and torch.is_grad_enabled() else _LEAST_CPU_RELU
        if x.layout is torch.strided and x.numel() < least:
            return x.contiguous().relu()
    _check_tensor("x", x)
    if not native.takes("relu", x):
        return reference.relu(x)
    node = MaskedRelu if x.is_cpu else Relu
    run = node.apply if x.requires_grad and torch.is_grad_enabled() else ops.relu.default
    return run(x)


def _autocast_widens(x: Tensor) -> bool:
    """Autocast runs torch's layer norm and softmax in fp32 on CUDA, and leaves them alone on the CPU."""
    return x.is_cuda and torch.is_autocast_enabled("cuda") and x.dtype != torch.float64


def _check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"expected {name} as a tensor, got {type(value).__name__}")


def _check_floating(value: Tensor, name: str = "x") -> None:
    _check_tensor(name, value)
    if not value.dtype.is_floating_point:
        raise TypeError(f"expected {name} in a floating-point dtype, got {value.dtype}; cast it")


def _check_parameter(name: str, parameter: Tensor | None, x: Tensor) -> None:
    if parameter is None:
        return
    _check_floating(parameter, name)
    if parameter.shape != (x.size(-1),):
        raise ValueError(f"expected {name} of shape [{x.size(-1)}], as x's last axis, got {list(parameter.shape)}")
    if parameter.device != x.device:
        raise ValueError(f"expected {name} on {x.device}, as x is, got {parameter.device}; move it")
