"""The ops in plain PyTorch, which has each of them, and the gradients of those that save only their result."""

import torch
import torch.nn.functional as F
from torch import Tensor


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return F.layer_norm(x, (x.size(-1),), weight, bias, eps)


def softmax(x: Tensor) -> Tensor:
    return torch.softmax(x, -1)


def relu(x: Tensor) -> Tensor:
    return torch.relu(x)


def softmax_backward(grad_out: Tensor, out: Tensor) -> Tensor:
    """In fp32."""
    grad_out, out = grad_out.float(), out.float()
    return out * (grad_out - (grad_out * out).sum(-1, keepdim=True))


def relu_backward(grad_out: Tensor, out: Tensor) -> Tensor:
    return grad_out.masked_fill(out <= 0, 0)
