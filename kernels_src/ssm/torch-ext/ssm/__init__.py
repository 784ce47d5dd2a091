"""State-space scans and their convolution: native kernels where this build has them, plain PyTorch elsewhere."""

from . import lti_reference
from ._runtime import set_fallback_handler
from .conv import causal_conv1d
from .examples import example_calls
from .lti import diagonal_scan, lti_scan
from .mimo import mimo_scan, mimo_step
from .mimo_operands import MimoState, mimo_state

__all__ = [
    "MimoState",
    "causal_conv1d",
    "diagonal_scan",
    "example_calls",
    "lti_reference",
    "lti_scan",
    "mimo_scan",
    "mimo_state",
    "mimo_step",
    "set_fallback_handler",
]
