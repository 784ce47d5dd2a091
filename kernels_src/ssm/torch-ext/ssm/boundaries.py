"""The boundaries of packed sequences, which the selective scan and the convolution both take."""

import torch
from torch import Tensor

from ._runtime import check_dtype, check_tensor, read_values, show


def check_boundaries(cu_seqlens: Tensor, x: Tensor) -> None:
    batch, length = x.shape[:2]
    check_tensor("cu_seqlens", cu_seqlens, None, x)
    check_dtype("cu_seqlens", cu_seqlens, (torch.int32, torch.int64))
    rows = cu_seqlens.shape[0] if cu_seqlens.dim() == 2 else 1
    if cu_seqlens.dim() not in (1, 2) or rows != batch or cu_seqlens.shape[-1] == 0:
        raise ValueError(
            f"expected cu_seqlens of shape [{batch}, sequences + 1], or [sequences + 1] with a batch of 1, "
            f"got {show(cu_seqlens.shape)}; give each row its boundaries, or pack all into one row"
        )
    if not cu_seqlens.is_cpu or torch.compiler.is_compiling():  # To read the values would be to wait for the device.
        return
    if read_values(cu_seqlens[..., 0].any() | (cu_seqlens.diff() < 0).any() | (cu_seqlens > length).any()):
        raise ValueError(f"expected cu_seqlens to rise from 0 to at most {length}, got {cu_seqlens}")
