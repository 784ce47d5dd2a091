"""Layers for Hugging Face's `kernelize`. Each lends its `forward` to a module that has the annotated attributes."""

from torch import Tensor, nn

from .experts import moe_experts

__all__ = ["SwigluExperts"]


class SwigluExperts(nn.Module):
    """For experts with the weights and the SiLU gate of transformers' `MixtralExperts`."""

    can_torch_compile = True
    gate_up_proj: Tensor
    down_proj: Tensor

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return moe_experts(hidden_states, self.gate_up_proj, self.down_proj, top_k_index, top_k_weights)
