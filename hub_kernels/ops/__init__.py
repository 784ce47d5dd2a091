"""The ops. Each picks its kernel by its tensors' device, and loads it at the first call."""

from .labels import gemm, linear_bce, linear_bce_step
from .moe import ClampedGate, moe_experts, transpose_experts
from .mra import mra_attention, mra_select_blocks
from .ssm import MimoState, diagonal_scan, lti_scan, mimo_scan, mimo_state, mimo_step

__all__ = [
    "ClampedGate",
    "MimoState",
    "diagonal_scan",
    "gemm",
    "linear_bce",
    "linear_bce_step",
    "lti_scan",
    "mimo_scan",
    "mimo_state",
    "mimo_step",
    "moe_experts",
    "mra_attention",
    "mra_select_blocks",
    "transpose_experts",
]
