"""Layer norm, softmax, ReLU and the matrix product: native kernels where this build has them, else plain PyTorch."""

from . import reference
from .fallback import set_fallback_handler
from .functional import layer_norm, relu, softmax
from .reference import matmul

__all__ = ["layer_norm", "matmul", "reference", "relu", "set_fallback_handler", "softmax"]
