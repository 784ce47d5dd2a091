"""The native ops as autograd nodes. They save no more than torch's own do.

A backward pass that is itself recorded, as with `create_graph=True`, runs in plain PyTorch.
"""

from typing import Any

import torch
from torch import Tensor

from . import reference
from ._ops import ops
from .fallback import report_fallback


def _is_recorded(op: str) -> bool:
    return torch.is_grad_enabled() and report_fallback(
        f"{op}'s backward pass", "the kernels have no second derivatives"
    )


class LayerNorm(torch.autograd.Function):
    """A bias needs a weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
        out: Tensor
        out, moments = ops.layer_norm_with_moments.default(x, weight, bias, eps)
        ctx.save_for_backward(x, moments, weight)
        ctx.eps = eps
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, moments, weight = ctx.saved_tensors
        _, for_weight, for_bias, _ = ctx.needs_input_grad
        if _is_recorded("layer_norm"):
            grad_x, grad_weight, grad_bias = reference.layer_norm_backward(grad_out, x, weight, ctx.eps)
        elif for_weight or for_bias:
            grad_x, grad_weight, grad_bias = ops.layer_norm_backward.default(grad_out, x, moments, weight)
        else:
            return ops.layer_norm_input_grad.default(grad_out, x, moments, weight), None, None, None
        return grad_x, grad_weight if for_weight else None, grad_bias if for_bias else None, None


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        out: Tensor = ops.softmax.default(x)
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Tensor:
        gradient = reference.softmax_backward if _is_recorded("softmax") else ops.softmax_backward.default
        return gradient(grad_out, *ctx.saved_tensors)


class Relu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        out: Tensor = ops.relu.default(x)
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Tensor:
        gradient = reference.relu_backward if _is_recorded("relu") else ops.relu_backward.default
        return gradient(grad_out, *ctx.saved_tensors)


class MaskedRelu(torch.autograd.Function):
    """For the CPU. It saves one bit an element instead of the result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        out: Tensor
        out, mask = ops.relu_with_mask.default(x)
        ctx.save_for_backward(mask)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Tensor:
        gradient = ops.relu_backward_by_mask.default
        if _is_recorded("relu"):
            return reference.relu_backward(grad_out, gradient(torch.ones_like(grad_out), *ctx.saved_tensors))
        grad_x: Tensor = gradient(grad_out, *ctx.saved_tensors)
        return grad_x
