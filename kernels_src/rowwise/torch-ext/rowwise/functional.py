"""The ops: each checks its arguments and picks the way to run them."""

import torch
from torch import Tensor

from . import autograd, native, reference
from ._runtime import (
    DEVICE_TYPE,
    NO_WORK,
    Obstacle,
    autocast_dtype,
    check_floats,
    check_tensor,
    checked_once,
    obstacle_to,
    runs_natively,
)

# In fp32 on the CPU, torch's ReLU is as fast as a copy and about 10 us cheaper to call. Ours gains from 32 MiB on,
# where malloc maps new memory for each result and we ask for huge pages. With a gradient it gains sooner, by its mask.
_LEAST_CPU_RELU = 2**23
_LEAST_TRAINED_CPU_RELU = 2**21  # on an EPYC it has 1.06 times torch's speed here, and 0.94 at half the size


def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` over the last axis, with the biased variance.

    Args:
        x: [..., width].
        weight, bias: [width], or None. Their dtype may differ from that of `x`.

    Returns:
        A contiguous tensor like `x`. Under autocast on CUDA it is fp32, as torch's is.
    """
    obstacle = _check_layer_norm(x, weight, bias, eps)
    run = autograd.layer_norm if runs_natively("layer_norm", obstacle) else reference.layer_norm
    if weight is None and bias is not None:
        weight = torch.ones_like(bias)
    dtype = torch.float32 if _autocast_widens(x) else x.dtype
    if weight is not None and (weight.dtype != dtype or (bias is not None and bias.dtype != dtype)):
        # Parameters in another precision count at their own. Only the CPU's kernels read such a mix.
        wide = torch.promote_types(dtype, torch.float32)
        weight, bias = weight.to(wide), None if bias is None else bias.to(wide)
        return run(x if x.is_cpu and run is autograd.layer_norm else x.to(wide), weight, bias, eps).to(dtype)
    return run(x if x.dtype == dtype else x.to(dtype), weight, bias, eps)


def softmax(x: Tensor) -> Tensor:
    """`exp(x) / sum(exp(x))` over the last axis. A row with NaN or +inf, or of only -inf, gives NaN, as in torch.

    Returns:
        A contiguous tensor like `x`. Under autocast on CUDA it is fp32, as torch's is.
    """
    if not runs_natively("softmax", _check_rows(x)):
        return reference.softmax(x)
    return autograd.softmax(x.float() if _autocast_widens(x) else x)


def relu(x: Tensor) -> Tensor:
    """`max(x, 0)`, as a contiguous tensor. NaN stays NaN, as in torch."""
    # This comes first because a million elements leave the caches cold, and each check then costs 0.5% of the op.
    if DEVICE_TYPE == "cpu" and isinstance(x, Tensor) and x.is_cpu and x.dtype is torch.float32:
        least = _LEAST_TRAINED_CPU_RELU if x.requires_grad and torch.is_grad_enabled() else _LEAST_CPU_RELU
        if x.layout is torch.strided and x.numel() < least:
            return x.contiguous().relu()
    return autograd.relu(x) if runs_natively("relu", _check_elements(x)) else reference.relu(x)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`torch.matmul`: on a plain product, torch's BLAS is already at the hardware's limit. No kernel is loaded."""
    return torch.matmul(a, b)


def _autocast_widens(x: Tensor) -> bool:
    """Autocast runs torch's layer norm and softmax in fp32 on CUDA, and leaves them alone on the CPU."""
    return x.is_cuda and autocast_dtype(x) is not None and x.dtype != torch.float64


@checked_once
def _check_elements(x: Tensor) -> Obstacle:
    check_tensor("x", x, None)
    return obstacle_to(native.DTYPES, x) or (None if x.numel() > 0 else NO_WORK)


@checked_once
def _check_rows(x: Tensor) -> Obstacle:
    check_floats("x", x, None)
    obstacle = _check_elements(x)
    if obstacle is None and x.ndim > 0 and x.shape[-1] > native.MAX_WIDTH:
        return "the kernels take rows of at most 2^30 elements"
    return obstacle


@checked_once
def _check_layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Obstacle:
    obstacle = _check_rows(x)
    if x.ndim == 0:
        raise ValueError("expected x with at least one axis, got a scalar")
    if not isinstance(eps, (float, int)):
        raise TypeError(f"expected eps as a number, got {type(eps).__name__}")
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            check_floats(name, parameter, (x.size(-1),), x, "it is as long as x's last axis")
            if parameter.dtype == torch.float64 and x.dtype != torch.float64:
                raise TypeError(f"expected {name} of at most 32 bits for x in {x.dtype}, got float64; cast it")
    return obstacle or obstacle_to(None, x, weight, bias)
