"""The adapter for transformers' `Mra*` models."""

from .roberta import mra_from_roberta

__all__ = ["mra_from_roberta"]
