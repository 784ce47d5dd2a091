"""The ways of training that would go wrong silently with a head that updates itself, or that is sharded."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

_ADVICE = "or train the head through `forward`, with an optimizer"

# One of the encoder's gradients as a step left it: which head stepped, and the tensor's version then.
_left_by_step = WeakTensorKeyDictionary()


def refuse_replicas(head: nn.Module, group: dist.ProcessGroup | None) -> None:
    """Each copy of the weights would see only its own rows, and they would drift apart."""
    world = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    shards = 1 if group is None else group.size()
    if shards != world:
        raise RuntimeError(
            f"train_step refuses replicated weights: expected the labels to be sharded over all {world} ranks, "
            f"got {shards}; make the head with process_group=torch.distributed.group.WORLD, {_ADVICE}"
        )
    if type(head.weight) is not nn.Parameter:
        raise RuntimeError(
            f"train_step refuses replicated or wrapped weights: expected a plain parameter, got a "
            f"{type(head.weight).__name__}; keep the head out of DataParallel, FSDP and parametrizations, {_ADVICE}"
        )


def step_inside_hooks(head: nn.Module, step: Callable[..., Tensor], hidden: Tensor, positives: Tensor) -> Tensor:
    """Hooks may change the inputs and see the loss. The update follows nothing else that they do."""
    if head.weight.is_meta:
        raise RuntimeError(f"train_step refuses offloaded weights, whose update would be lost; load them, {_ADVICE}")
    if head._backward_hooks or head._backward_pre_hooks:
        raise RuntimeError(
            f"train_step refuses backward hooks, since the head has no such pass; remove them, {_ADVICE}"
        )
    losses = []

    def noted(hidden: Tensor, positives: Tensor) -> Tensor:
        losses.append(step(hidden, positives))
        return losses[0]

    loss = head(hidden, positives, _instead=noted)
    if not isinstance(loss, Tensor) or loss.data_ptr() != losses[0].data_ptr() or losses[0]._version:
        raise RuntimeError(
            "train_step refuses a hook that changes the loss: it has already taken the step of the unchanged one; "
            f"remove the hook, {_ADVICE}"
        )
    return loss


def refuse_data_parallel(head: nn.Module) -> None:
    """DistributedDataParallel takes the ranks' shards for copies of one tensor, and averages their gradients."""
    wrapper = nn.parallel.DistributedDataParallel._get_active_ddp_module()
    if wrapper is not None and any(parameter is head.weight for parameter in wrapper._module_parameters):
        raise RuntimeError("expected a sharded XmcHead outside DistributedDataParallel; wrap the encoder alone")


def refuse_accumulation(head: nn.Module, witness: Tensor | None) -> None:
    if any(parameter.grad is not None for parameter in head.parameters()):
        raise RuntimeError(
            "train_step refuses gradient accumulation: expected no stored gradient of the head, found one; "
            f"clear it with head.zero_grad(), {_ADVICE}"
        )
    grad = None if witness is None else witness.grad
    if grad is not None and _left_by_step.get(grad) == (id(head), grad._version):
        raise RuntimeError(
            "train_step refuses gradient accumulation: it updates the head at once, but the encoder still has the "
            f"last step's gradients; step the encoder's optimizer and call zero_grad() after each call, {_ADVICE}"
        )


def witness_of(hidden: Tensor) -> Tensor | None:
    """One tensor in which a backward pass from `hidden` leaves a gradient."""
    if hidden.grad_fn is None:
        return hidden if hidden.requires_grad else None
    nodes: list[Any] = [hidden.grad_fn]
    seen = set(nodes)
    for node in nodes:
        if isinstance(leaf := getattr(node, "variable", None), Tensor):
            return leaf
        unseen = [earlier for earlier, _ in node.next_functions if earlier is not None and earlier not in seen]
        seen.update(unseen)
        nodes += unseen
    return None


def remember_gradient(head: nn.Module, witness: Tensor | None) -> None:
    if witness is not None and witness.grad is not None:
        _left_by_step[witness.grad] = id(head), witness.grad._version


class _Spent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor) -> Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NoReturn:
        raise RuntimeError(
            "train_step refuses loss scaling and gradient accumulation: it has already updated the head and run the "
            f"backward pass, unscaled; don't call backward() on its loss, and use bfloat16 with no scaler, {_ADVICE}"
        )


def spent(loss: Tensor) -> Tensor:
    """The loss, such that a backward pass from it says why there is none."""
    result: Tensor = _Spent.apply(loss.detach().requires_grad_())
    return result
