"""Runs attention with sinks on the `attention` kernel, in place of eager attention."""
