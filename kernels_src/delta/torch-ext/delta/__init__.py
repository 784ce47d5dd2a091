"""The gated delta rule of the linear-attention hybrids, and its step for decoding."""

from . import layers, reference
from ._runtime import set_fallback_handler
from .examples import example_calls
from .functional import gated_delta_rule, gated_delta_step

__all__ = ["example_calls", "gated_delta_rule", "gated_delta_step", "layers", "reference", "set_fallback_handler"]
