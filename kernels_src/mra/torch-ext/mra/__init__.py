"""Multi-resolution attention: native kernels where this build has them, plain PyTorch elsewhere."""

from . import layers, reference, tile_reference
from ._runtime import set_fallback_handler
from .attention import mra_attention, mra_select_blocks
from .examples import example_calls
from .tile_ops import index_max, mm_to_sparse, reduce_sum, scatter, sparse_dense_mm

__all__ = [
    "example_calls",
    "index_max",
    "layers",
    "mm_to_sparse",
    "mra_attention",
    "mra_select_blocks",
    "reduce_sum",
    "reference",
    "scatter",
    "set_fallback_handler",
    "sparse_dense_mm",
    "tile_reference",
]
