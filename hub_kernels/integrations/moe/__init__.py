"""The adapter for transformers' experts interface."""

from .switch import disable, enable

__all__ = ["disable", "enable"]
