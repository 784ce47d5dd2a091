"""The adapter for transformers' `Mra*` models."""

from .roberta import mra_from_roberta
from .switch import disable, enable

__all__ = ["disable", "enable", "mra_from_roberta"]
