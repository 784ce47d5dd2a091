"""The ops. Each picks its kernel by its tensors' device, and loads it at the first call.

Each module here is named after a kernel, and `make ops` writes it from the definitions of the names below.
"""

from .attention import decode_attention, sink_attention
from .delta import gated_delta_rule, gated_delta_step
from .gemm import gemm, linear_bce, linear_bce_step, linear_cross_entropy, packed_linear, unpack
from .moe import ClampedGate, PackedWeight, Weight, moe_experts, transpose_experts
from .mra import mra_attention, mra_select_blocks
from .rowwise import (
    add_rms_norm,
    cross_entropy,
    gated_activation,
    layer_norm,
    matmul,
    relu,
    rms_norm,
    rope,
    route,
    softmax,
)
from .ssm import MimoState, causal_conv1d, diagonal_scan, lti_scan, mimo_scan, mimo_state, mimo_step

__all__ = [
    "ClampedGate",
    "MimoState",
    "PackedWeight",
    "Weight",
    "add_rms_norm",
    "causal_conv1d",
    "cross_entropy",
    "decode_attention",
    "diagonal_scan",
    "gated_activation",
    "gated_delta_rule",
    "gated_delta_step",
    "gemm",
    "layer_norm",
    "linear_bce",
    "linear_bce_step",
    "linear_cross_entropy",
    "lti_scan",
    "matmul",
    "mimo_scan",
    "mimo_state",
    "mimo_step",
    "moe_experts",
    "mra_attention",
    "mra_select_blocks",
    "packed_linear",
    "relu",
    "rms_norm",
    "rope",
    "route",
    "sink_attention",
    "softmax",
    "transpose_experts",
    "unpack",
]
