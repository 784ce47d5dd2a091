"""Rounds a weight to 4-bit integers, with a scale for each group of columns.

The result has the same bits on every device, and whether a checkpoint is loaded in its own dtype, in bfloat16 or in
float32. An adapter that was trained over it therefore finds the same weights when it is merged elsewhere.
"""

import torch
from torch import Tensor

from ...ops import PackedWeight

GROUP = 32
_LOWEST, _HIGHEST = -8, 7
# The codes onto which a group's largest value is tried. There is one more below zero than above, so the scale takes
# the sign that puts that value below.
_TRIED = (-7.0, -7.25, -7.5, -7.75, -8.0, -8.25, -8.5)
_STEPS = 8192  # The search rounds its terms to such parts of 1, so that their sums are exact in any order.
_VALUES_AT_ONCE = {"cpu": 2**17, "cuda": 2**24}  # so many stay in a core's cache, or hide the launches of a GPU


@torch.no_grad()
def to_int4(weight: Tensor) -> PackedWeight:
    """[..., out, in], with `in` a multiple of `GROUP`. The scales are bfloat16."""
    *sizes, width = weight.shape
    codes = weight.new_empty((*sizes, width // 8), dtype=torch.int32)
    scales = weight.new_empty((*sizes, width // GROUP), dtype=torch.bfloat16)
    step = max(1, _VALUES_AT_ONCE.get(weight.device.type, 2**22) // width)
    is_flat = weight.is_contiguous() or weight.dim() == 2
    all_three = weight, codes, scales
    for matrices in [[one.flatten(0, -2) for one in all_three]] if is_flat else zip(*all_three, strict=True):
        for rows, their_codes, their_scales in zip(*(one.split(step) for one in matrices), strict=True):
            groups = rows.reshape(-1, GROUP).bfloat16().float()
            best = _best_scales(groups).bfloat16()
            nibbles = _rounded(groups, best.float()).sub_(_LOWEST).view(-1, 2)
            their_codes.view(torch.uint8).view(-1).copy_(torch.add(nibbles[:, 0], nibbles[:, 1], alpha=16))
            their_scales.view(-1).copy_(best[:, 0])
    return PackedWeight("int4", codes, scales, (1, GROUP))


def _rounded(groups: Tensor, scales: Tensor) -> Tensor:
    return (groups / scales.where(scales != 0, torch.inf)).round_().clamp_(_LOWEST, _HIGHEST)


def _best_scales(groups: Tensor) -> Tensor:
    """Each squared error counts by its weight's square, because models suffer most where large weights are off.

    For codes q of weights w, the best scale is then sum(w^3 q) / sum(w^2 q^2). It lowers the error by itself times the
    first of those sums.
    """
    low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    largest = low.where(-low > high, high)
    unit = groups / largest.where(largest != 0, 1)
    squares = (unit * unit).mul_(_STEPS)
    cubes, squares = (squares * unit).round_(), squares.round_()
    best, most = torch.zeros_like(largest), torch.zeros_like(largest)
    for code in _TRIED:
        codes = (unit * code).round_().clamp_(_LOWEST, _HIGHEST)
        product = (codes * cubes).sum(1, keepdim=True)
        scale = product / codes.mul_(codes).mul_(squares).sum(1, keepdim=True).clamp_(min=1)
        gain = scale * product
        best, most = scale.where(gain > most, best), torch.maximum(gain, most)
    return best * largest
