"""State-space scans and their convolution: native kernels where this build has them, plain PyTorch elsewhere."""

from . import layers
from ._runtime import set_fallback_handler
from .conv.functional import causal_conv1d
from .diagonal.functional import diagonal_scan
from .examples import example_calls
from .lti.functional import lti_scan
from .mimo.functional import mimo_scan, mimo_step
from .mimo.operands import MimoState, mimo_state
from .mimo.step_sizes import step_sizes

__all__ = [
    "MimoState",
    "causal_conv1d",
    "diagonal_scan",
    "example_calls",
    "layers",
    "lti_scan",
    "mimo_scan",
    "mimo_state",
    "mimo_step",
    "set_fallback_handler",
    "step_sizes",
]
