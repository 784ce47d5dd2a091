"""Layer norm, softmax, ReLU and the matrix product: native kernels where this build has them, else plain PyTorch."""

from . import reference
from ._runtime import set_fallback_handler
from .examples import example_calls
from .functional import layer_norm, matmul, relu, softmax

__all__ = ["example_calls", "layer_norm", "matmul", "reference", "relu", "set_fallback_handler", "softmax"]
