"""What the blocks outside the experts interface share."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ...ops.moe import Weight, moe_experts
from ...plain import GLOBAL_HOOKS
from ..compat import is_output_recorder
from .gates import activation_name

HOOKED = "its router or its experts have a hook or a wrapper"
NOT_PLAIN = "its weights are quantised or distributed"
PROBE_TOKENS, PROBE_WIDTH, PROBE_INNER = 9, 8, 6


def has_hooks(module: nn.Module) -> bool:
    """Unlike `is_hooked`, it allows what only places the weights, or records an output for transformers."""
    if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks or any(GLOBAL_HOOKS):
        return True
    own = vars(module)
    return ("forward" in own and "_hf_hook" not in own) or not all(
        map(is_output_recorder, module._forward_hooks.values())
    )


def run_gated(
    hidden: Tensor, up: Tensor | Weight, down: Tensor | Weight, index: Tensor, weights: Tensor, act_fn: Any
) -> Tensor:
    return moe_experts(hidden, up, down, index, weights, activation=activation_name(act_fn) or _unfused(act_fn))


def _unfused(act_fn: Any) -> Callable[[Tensor], Tensor]:
    def gate(pre: Tensor) -> Tensor:
        first, second = pre.chunk(2, dim=-1)
        activated: Tensor = act_fn(first)
        return activated * second

    return gate


def formula(hidden: Tensor, up: Tensor, down: Tensor, index: Tensor, weights: Tensor, act_fn: Any) -> Tensor:
    """What `run_gated` computes, for a probe."""
    inner = _unfused(act_fn)((up[index] @ hidden[:, None, :, None])[..., 0])
    return ((down[index] @ inner[..., None])[..., 0] * weights[..., None]).sum(1)
