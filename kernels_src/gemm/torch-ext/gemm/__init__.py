"""Products and losses for heads with many classes: native where this build has them, else plain PyTorch."""

from . import few_rows, layers, reference
from ._runtime import set_fallback_handler
from .bce import linear_bce, linear_bce_step
from .examples import example_calls
from .head import linear_cross_entropy
from .product import gemm

__all__ = [
    "example_calls",
    "few_rows",
    "gemm",
    "layers",
    "linear_bce",
    "linear_bce_step",
    "linear_cross_entropy",
    "reference",
    "set_fallback_handler",
]
