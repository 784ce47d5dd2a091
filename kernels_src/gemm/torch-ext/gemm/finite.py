"""Keeps a training step that is not finite away from the parameters.

A step overwrites the first labels before it has seen the last, so it is judged in advance, from its other operands. All
shards of a classifier get the same ones, and so decide alike. Nothing here waits for the device.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def finite_step(
    x: Tensor, positives: Tensor, all_labels: int, factor: Tensor, rate: Tensor, keep: Tensor
) -> tuple[Tensor, Tensor, Tensor, tuple[Tensor, Tensor, Tensor]]:
    """Whether the step is taken, and then `x`, `positives` and the three numbers of `bce_step`.

    If it is not, they make a step that subtracts +0 from each parameter, which changes no bit of it, even of a -0.
    """
    known = positives.clamp(-1, all_labels - 1) == positives
    taken = _stays_finite(x, rate, keep) & known.all()
    numbers = factor.where(taken, 0), rate.where(taken, 0), keep.where(taken, 1)
    # Without positives no gradient is negative. A wrong id stays, for the CPU kernel to refuse.
    return taken, x.where(taken, 0), positives.masked_fill(known > taken, -1), numbers


def _stays_finite(x: Tensor, rate: Tensor, keep: Tensor) -> Tensor:
    """Whether no logit and no update can overflow, for weights up to the square root of their dtype's largest value."""
    largest, largest_sum = torch.finfo(x.dtype).max, torch.finfo(rate.dtype).max
    # A logit's gradient lies in [-1, 1]. So a weight's is at most the sum of its column of |x|, and a bias's the rows.
    columns = torch.linalg.vector_norm(x, 1, 0, dtype=rate.dtype)
    gradient = (columns if x.shape[1] else F.pad(columns, (0, 1))).amax() + x.shape[0]
    reach = (rate.abs() * gradient).add(keep.abs(), alpha=math.sqrt(largest))
    return (reach < largest) & (gradient < math.sqrt(largest_sum) / (x.shape[1] + 1))
