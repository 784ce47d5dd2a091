"""The native ops as autograd nodes. They save no more than torch's own do."""

from typing import Any

import torch
from torch import Tensor

from . import native, reference
from ._runtime import DEVICE_TYPE, differentiable


class _LayerNorm(torch.autograd.Function):
    """A bias needs a weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
        out, moments = native.layer_norm_with_moments(x, weight, bias, eps)
        ctx.save_for_backward(x, weight, bias, moments)
        ctx.eps = eps
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, _, moments = ctx.saved_tensors
        _, for_weight, for_bias, _ = ctx.needs_input_grad
        if not (for_weight or for_bias):
            return native.layer_norm_input_grad(grad_out, x, moments, weight), None, None, None
        grad_x, grad_weight, grad_bias = native.layer_norm_backward(grad_out, x, moments, weight)
        return grad_x, grad_weight if for_weight else None, grad_bias if for_bias else None, None

    @staticmethod
    def replay(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, moments: Tensor) -> Tensor:
        weight, bias = (None if parameter is None else parameter.float() for parameter in (weight, bias))
        return reference.layer_norm(x.float(), weight, bias, ctx.eps).to(x.dtype)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        out = native.softmax(x)
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Tensor:
        return native.softmax_backward(grad_out, *ctx.saved_tensors)

    @staticmethod
    def plain_backward(ctx: Any, grad_out: Tensor) -> Tensor:
        return reference.softmax_backward(grad_out, *ctx.saved_tensors)


class _Relu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        out = native.relu(x)
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Tensor:
        return native.relu_backward(grad_out, *ctx.saved_tensors)

    @staticmethod
    def plain_backward(ctx: Any, grad_out: Tensor) -> Tensor:
        return reference.relu_backward(grad_out, *ctx.saved_tensors)


class _MaskedRelu(torch.autograd.Function):
    """For the CPU. It saves one bit an element instead of the result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        out, mask = native.relu_with_mask(x)
        ctx.save_for_backward(mask)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Tensor:
        return native.relu_backward_by_mask(grad_out, *ctx.saved_tensors)

    @staticmethod
    def plain_backward(ctx: Any, grad_out: Tensor) -> Tensor:
        ones = torch.ones(grad_out.shape, dtype=grad_out.dtype, device=grad_out.device)
        return reference.relu_backward(grad_out, native.relu_backward_by_mask(ones, *ctx.saved_tensors))


layer_norm = differentiable("layer_norm", _LayerNorm, native.layer_norm)
softmax = differentiable("softmax", _Softmax, native.softmax)
relu = differentiable("relu", _MaskedRelu if DEVICE_TYPE == "cpu" else _Relu, native.relu)
