"""Products and losses for classifiers with millions of labels: native where this build has them, else plain PyTorch."""

from . import reference
from .bce import linear_bce, linear_bce_step
from .fallback import set_fallback_handler
from .product import gemm

__all__ = ["gemm", "linear_bce", "linear_bce_step", "reference", "set_fallback_handler"]
