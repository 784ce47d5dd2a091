"""Causal attention with sinks and windows, in memory that is linear in the length, and its step for decoding."""

from . import layers, reference
from ._runtime import set_fallback_handler
from .decoding import decode_attention
from .examples import example_calls
from .functional import sink_attention

__all__ = ["decode_attention", "example_calls", "layers", "reference", "set_fallback_handler", "sink_attention"]
