"""Layers for Hugging Face's `kernelize`. Each lends its `forward` to a module that has the annotated attributes."""

from torch import Tensor, nn

from .head import linear_cross_entropy

__all__ = ["LinearCrossEntropy"]


class LinearCrossEntropy(nn.Module):
    """A linear head and its mean loss, which ignores the label -100."""

    can_torch_compile = True
    weight: Tensor
    bias: Tensor | None

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return linear_cross_entropy(x, self.weight, labels, bias=self.bias)
