"""Mixture-of-experts layers: native kernels where this build has them, plain PyTorch elsewhere."""

from . import layers, reference
from ._runtime import set_fallback_handler
from ._runtime.formats import PackedWeight
from ._runtime.gates import ClampedGate
from .examples import example_calls
from .experts import moe_experts
from .transpose import transpose_experts
from .weight import Weight

__all__ = [
    "ClampedGate",
    "PackedWeight",
    "Weight",
    "example_calls",
    "layers",
    "moe_experts",
    "reference",
    "set_fallback_handler",
    "transpose_experts",
]
