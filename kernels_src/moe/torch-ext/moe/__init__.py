"""Mixture-of-experts layers: native kernels where this build has them, plain PyTorch elsewhere."""

from . import reference
from .experts import moe_experts
from .fallback import set_fallback_handler
from .gates import ClampedGate
from .transpose import transpose_experts

__all__ = ["ClampedGate", "moe_experts", "reference", "set_fallback_handler", "transpose_experts"]
