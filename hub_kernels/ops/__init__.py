"""The ops. Each picks its kernel by its tensors' device, and loads it at the first call."""

from .moe import ClampedGate, moe_experts, transpose_experts

__all__ = ["ClampedGate", "moe_experts", "transpose_experts"]
