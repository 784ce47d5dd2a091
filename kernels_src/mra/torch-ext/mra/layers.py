"""Layers for Hugging Face's `kernelize`. Each lends its `forward` to a module that has the annotated attributes."""

from torch import Tensor, nn

from .attention import mra_attention

__all__ = ["MraAttention"]


class MraAttention(nn.Module):
    """`mra_attention` with the module's budget of blocks."""

    can_torch_compile = True
    num_blocks: int

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        return mra_attention(q, k, v, mask, num_blocks=self.num_blocks)
