"""The causal convolution in plain PyTorch, for any device, dtype and width. x is [B, T, C] here."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..precision import precision_for


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, boundaries: Tensor | None, silu: bool) -> Tensor:
    dtype, length, width = precision_for(x), x.shape[1], weight.shape[1]
    padded = F.pad(x.to(dtype), (0, 0, width - 1, 0))
    position = None if boundaries is None else _positions(boundaries, length)
    y = padded.new_zeros(()) if bias is None else bias.to(dtype)
    for tap, factor in enumerate(weight.to(dtype).unbind(1)):
        inputs = padded[:, tap : tap + length]
        y = y + factor * (inputs if position is None else torch.where(position >= width - 1 - tap, inputs, 0))
    if silu:
        y = F.silu(y)
    return (y if position is None else torch.where(position >= 0, y, 0)).to(x.dtype).contiguous()


def _positions(boundaries: Tensor, length: int) -> Tensor:
    """[B, T, 1]: each token's place in its sequence, and -1 if it is unused."""
    boundaries = F.pad(boundaries.long(), (1, 0))
    tokens = torch.arange(length, device=boundaries.device).repeat(boundaries.shape[0], 1)
    passed = torch.searchsorted(boundaries, tokens, right=True)
    begin = boundaries.gather(1, (passed - 1).clamp_min(0))
    return torch.where(passed < boundaries.shape[1], tokens - begin, -1)[..., None]
