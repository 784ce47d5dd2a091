"""Products and losses for heads with many classes: native where this build has them, else plain PyTorch."""

from . import few_rows, layers, reference
from ._runtime import set_fallback_handler
from ._runtime.formats import PackedWeight
from .bce import linear_bce, linear_bce_step
from .examples import example_calls
from .head import linear_cross_entropy
from .packed import packed_linear, unpack
from .product import gemm

__all__ = [
    "PackedWeight",
    "example_calls",
    "few_rows",
    "gemm",
    "layers",
    "linear_bce",
    "linear_bce_step",
    "linear_cross_entropy",
    "packed_linear",
    "reference",
    "set_fallback_handler",
    "unpack",
]
