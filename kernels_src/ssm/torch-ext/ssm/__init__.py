"""State-space scans: native kernels where this build has them, plain PyTorch elsewhere."""

from .fallback import set_fallback_handler
from .mimo import mimo_scan, mimo_step
from .mimo_operands import MimoState, mimo_state

__all__ = [
    "MimoState",
    "mimo_scan",
    "mimo_state",
    "mimo_step",
    "set_fallback_handler",
]
