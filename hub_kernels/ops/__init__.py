"""The ops. Each picks its kernel by its tensors' device, and loads it at the first call."""

from .moe import ClampedGate, moe_experts, transpose_experts
from .mra import mra_attention, mra_select_blocks
from .ssm import MimoState, causal_conv1d, diagonal_scan, lti_scan, mimo_scan, mimo_state, mimo_step

__all__ = [
    "ClampedGate",
    "MimoState",
    "causal_conv1d",
    "diagonal_scan",
    "lti_scan",
    "mimo_scan",
    "mimo_state",
    "mimo_step",
    "moe_experts",
    "mra_attention",
    "mra_select_blocks",
    "transpose_experts",
]
