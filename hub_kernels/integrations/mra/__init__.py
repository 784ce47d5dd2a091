"""The adapter for transformers' `Mra*` models."""

from .switch import disable, enable

__all__ = ["disable", "enable"]
