"""LoRA under transformers' expert parallelism: each rank has some of the experts, and the adapters of all."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..plans import slot_of
from .terms import Term, factors_of

_made_equal = WeakIdKeyDictionary()


@torch.compiler.disable
def own_part(term: Term, wrapper: Any, experts: Any) -> Term | str:
    """For experts whose `forward` has been replaced: the term of this rank's experts, or why PEFT has to run."""
    weight, config = experts._parameters.get(wrapper.parameter_name), _distributed_config(wrapper)
    is_split = hasattr(weight, "placements") and weight.placements[-1].is_shard(0)
    if not (is_split and config is not None and config.enable_expert_parallel):
        return "the forward of its experts has been replaced"
    mesh = weight.device_mesh
    group = mesh.get_group(mesh.ndim - 1)
    for _, *factors in factors_of(wrapper):
        for factor in factors:
            if factor not in _made_equal:  # Each rank has drawn its own, and one rank will save them all.
                dist.broadcast(factor.data, dist.get_global_rank(group, 0), group)
                _made_equal[factor] = True
    batches = group.size() // config.tp_size
    a, b = _OwnExperts.apply(term.a, term.b, group, batches)
    return Term(a, b, term.scale)


def _distributed_config(module: Any) -> Any:
    """Only the top model has it."""
    slot = slot_of(module)
    while slot is not None:
        config = getattr(vars(slot.module() or module).get("config"), "distributed_config", None)
        if config is not None:
            return config
        slot = slot.parent
    return None


class _OwnExperts(torch.autograd.Function):
    """Every rank gets the gradients of all experts, as the mean over the different batches that the group has read."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, group: Any, batches: int) -> tuple[Tensor, Tensor]:
        ctx.group, ctx.batches = group, batches
        return a.chunk(group.size())[group.rank()], b.chunk(group.size())[group.rank()]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gathered = []
        for grad in grads:
            whole = grad.new_empty(ctx.group.size() * grad.shape[0], *grad.shape[1:])
            dist.all_gather(list(whole.chunk(ctx.group.size())), grad.contiguous(), ctx.group)
            gathered.append(whole.div_(ctx.batches))
        return *gathered, None, None
