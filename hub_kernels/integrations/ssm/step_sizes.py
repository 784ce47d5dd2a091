"""The step and the decay of a mixer's one token, where the ssm kernel can compute them in a single launch."""

from torch import Tensor

from ...ops._dispatch import kernel_for
from ..calls import obstacle_for


def fused_step_sizes(
    delta: Tensor, bias: Tensor, a: Tensor, rate: str, least_rate: float = 0.0
) -> tuple[Tensor, Tensor] | None:
    """The kernel's `step_sizes`, or None. A project may be locked to a version without it."""
    if obstacle_for(delta) or not (function := getattr(kernel_for("ssm", delta.device), "step_sizes", None)):
        return None
    sizes: tuple[Tensor, Tensor] | None = function(delta, bias, a, rate, least_rate)
    return sizes
