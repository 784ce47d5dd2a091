"""State-space scans: native kernels where this build has them, plain PyTorch elsewhere."""

from .fallback import set_fallback_handler

__all__ = [
    "set_fallback_handler",
]
