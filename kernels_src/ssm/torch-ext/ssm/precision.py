"""The precision in which the ops compute."""

import torch
from torch import Tensor


def precision_for(x: Tensor) -> torch.dtype:
    """The dtype of the state and of all sums."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Faster than `to` where there is nothing to do. None stays None."""
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)  # type: ignore[return-value]
