"""Layers for Hugging Face's `kernelize`. Each lends its `forward` to a module that has the annotated attributes."""

from torch import Tensor, nn

from .conv.functional import causal_conv1d

__all__ = ["CausalConv1d"]


class CausalConv1d(nn.Module):
    """For a depthwise `nn.Conv1d` whose result is cut to the length of its input, which is [B, C, T]."""

    can_torch_compile = True
    weight: Tensor
    bias: Tensor | None

    def forward(self, x: Tensor) -> Tensor:
        return causal_conv1d(x, self.weight.squeeze(1), self.bias)
