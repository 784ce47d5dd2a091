"""The adapter for the Mamba-2 layers of transformers' models."""

from .switch import disable, enable

__all__ = ["disable", "enable"]
