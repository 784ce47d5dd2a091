"""Layers for Hugging Face's `kernelize`. Each lends its `forward` to a module that has the annotated attributes."""

import torch
from torch import Tensor, nn

from .functional import layer_norm
from .gates import gated_activation
from .norms import rms_norm
from .rotary import rope

__all__ = ["ApplyRotary", "LayerNorm", "RMSNorm", "SiluAndMul"]


class RMSNorm(nn.Module):
    """For transformers' `RMSNorm`."""

    can_torch_compile = True
    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        normed = rms_norm(hidden_states, self.weight, self.variance_epsilon)
        return normed.to(torch.promote_types(normed.dtype, self.weight.dtype))


class ApplyRotary(nn.Module):
    """For transformers' `rotary_pos_emb`, which pairs the halves of a head."""

    can_torch_compile = True

    def forward(
        self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
    ) -> tuple[Tensor, Tensor | None]:
        return rope(q, k, cos, sin, head_axis=unsqueeze_dim)


class LayerNorm(nn.Module):
    """For an `nn.LayerNorm` over the last axis."""

    can_torch_compile = True
    normalized_shape: tuple[int, ...]
    weight: Tensor | None
    bias: Tensor | None
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        if len(self.normalized_shape) != 1:
            raise ValueError(f"expected a norm over one axis, got {self.normalized_shape}; leave this layer unmapped")
        return layer_norm(x, self.weight, self.bias, self.eps)


class SiluAndMul(nn.Module):
    """`silu(gate) * up`, where the last axis holds the gate and then up."""

    can_torch_compile = True

    def forward(self, x: Tensor) -> Tensor:
        return gated_activation(x)
