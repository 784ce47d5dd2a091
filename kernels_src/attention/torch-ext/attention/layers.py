"""Layers for Hugging Face's `kernelize`. Each lends its `forward` to a module that has the annotated attributes."""

from torch import Tensor, nn

from .functional import sink_attention

__all__ = ["SinkAttention"]


class SinkAttention(nn.Module):
    """`sink_attention` with the module's sinks and window."""

    can_torch_compile = True
    sinks: Tensor | None
    sliding_window: int | None

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return sink_attention(q, k, v, self.sinks, window=self.sliding_window)
