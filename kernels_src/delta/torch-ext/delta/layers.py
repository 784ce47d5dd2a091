"""Layers for Hugging Face's `kernelize`. Each lends its `forward` to a module that has the annotated attributes."""

from torch import Tensor, nn

from .functional import gated_delta_rule

__all__ = ["GatedDeltaRule"]


class GatedDeltaRule(nn.Module):
    """`gated_delta_rule` from a state of zeros."""

    can_torch_compile = True
    normalize_qk: bool

    def forward(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        return gated_delta_rule(q, k, v, g, beta, normalize_qk=self.normalize_qk)
