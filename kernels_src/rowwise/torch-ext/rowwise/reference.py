"""The ops in plain PyTorch, which has each of them, and their gradients in a form that can be differentiated again."""

import torch
import torch.nn.functional as F
from torch import Tensor


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return F.layer_norm(x, (x.size(-1),), weight, bias, eps)


def softmax(x: Tensor) -> Tensor:
    return torch.softmax(x, -1)


def relu(x: Tensor) -> Tensor:
    return torch.relu(x)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`torch.matmul`, in every build: on a plain product, torch's BLAS is already at the hardware's limit."""
    return torch.matmul(a, b)


def layer_norm_backward(
    grad_out: Tensor, x: Tensor, weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, the weight and the bias, in fp32."""
    grad_out, x = grad_out.float(), x.float()
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    scale = torch.rsqrt(variance + eps)
    normal = (x - mean) * scale
    grad = grad_out if weight is None else grad_out * weight
    grad_x = scale * (grad - grad.mean(-1, keepdim=True) - normal * (grad * normal).mean(-1, keepdim=True))
    return grad_x, (grad_out * normal).sum_to_size(x.shape[-1]), grad_out.sum_to_size(x.shape[-1])


def softmax_backward(grad_out: Tensor, out: Tensor) -> Tensor:
    """In fp32."""
    grad_out, out = grad_out.float(), out.float()
    return out * (grad_out - (grad_out * out).sum(-1, keepdim=True))


def relu_backward(grad_out: Tensor, out: Tensor) -> Tensor:
    return grad_out.masked_fill(out <= 0, 0)
