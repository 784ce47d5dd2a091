"""Causal attention with sinks and windows, in memory that is linear in the length."""

from . import reference
from ._runtime import set_fallback_handler
from .examples import example_calls
from .functional import sink_attention

__all__ = ["example_calls", "reference", "set_fallback_handler", "sink_attention"]
