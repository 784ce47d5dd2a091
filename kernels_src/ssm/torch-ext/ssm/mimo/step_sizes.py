"""A decoding step's `dt` and `log_decay` in one launch, for the mixers. It has no gradient."""

from torch import Tensor

from .._runtime import DEVICE_TYPE, KERNEL_FLOATS, is_transformed, needs_gradient, obstacle_to
from . import native

_RATES = ("exp", "softplus", "heavy_tail")  # as in step_sizes.h


def step_sizes(
    delta: Tensor, bias: Tensor, a: Tensor, rate: str, least_rate: float = 0.0
) -> tuple[Tensor, Tensor] | None:
    """`dt = softplus(delta + bias)` and `-max(rate(a), least_rate) * dt` in fp32, or None if torch has to compute them.

    Args:
        delta: [batch, heads].
        bias: [heads].
        a: either of those shapes.
        rate: "exp", "softplus", or "heavy_tail", which is `1 + a` from 0 on and `1 / (1 - a)` below.
    """
    if DEVICE_TYPE is None or needs_gradient(delta, bias, a) or is_transformed() or delta.numel() == 0:
        return None
    if obstacle_to(KERNEL_FLOATS, delta, bias, a) or bias.dtype not in KERNEL_FLOATS or a.dtype not in KERNEL_FLOATS:
        return None
    return native.step_sizes(delta, bias, a.expand(delta.shape), _RATES.index(rate), least_rate)
