"""Linear layers on the few rows of a decoding step, for the adapters. They have no gradient."""

from collections.abc import Sequence

from torch import Tensor

from . import native
from ._runtime import DEVICE_TYPE

MOST_ROWS, MOST_LAYERS = 8 if DEVICE_TYPE == "cuda" else 4, 3  # as in few_rows.h

Layer = tuple[Tensor, Tensor | None]  # a weight and a bias


def takes(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the kernel can read this weight where it lies."""
    if x.device.type != DEVICE_TYPE or x.dtype not in native.FEW_ROWS_DTYPES or weight.ndim != 2:
        return False
    outputs, depth = weight.shape
    if x.shape[-1:] != (depth,) or depth % 8 or not 0 < x.numel() <= MOST_ROWS * depth or outputs == 0:
        return False
    if bias is not None and (bias.shape, bias.dtype, bias.device) != ((outputs,), x.dtype, x.device):
        return False
    return (
        (weight.dtype, weight.device) == (x.dtype, x.device)
        and weight.is_contiguous()
        and not (x.is_cuda and weight.data_ptr() % 16)
    )


def linears(x: Tensor, layers: Sequence[Layer]) -> list[Tensor]:
    """`F.linear(x, weight, bias)` for up to `MOST_LAYERS` layers that the kernel `takes`, in one launch."""
    operands = [one for layer in layers for one in layer] + [None, None] * (MOST_LAYERS - len(layers))
    results = native.linears(x.reshape(-1, x.shape[-1]), *operands)
    return [out.view(*x.shape[:-1], -1) for out in results if out is not None]
