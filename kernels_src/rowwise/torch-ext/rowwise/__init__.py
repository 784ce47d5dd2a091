"""Norms, RoPE, gates, routing and losses: native kernels where this build has them, else plain PyTorch."""

from . import layers, reference
from ._runtime import set_fallback_handler
from ._runtime.gates import ClampedGate
from .examples import example_calls
from .functional import layer_norm, matmul, relu, softmax
from .gates import gated_activation
from .losses import cross_entropy
from .norms import add_rms_norm, rms_norm
from .rotary import rope
from .routing import route
from .wide_residual import wide_residual

__all__ = [
    "ClampedGate",
    "add_rms_norm",
    "cross_entropy",
    "example_calls",
    "gated_activation",
    "layer_norm",
    "layers",
    "matmul",
    "reference",
    "relu",
    "rms_norm",
    "rope",
    "route",
    "set_fallback_handler",
    "softmax",
    "wide_residual",
]
