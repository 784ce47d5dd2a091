"""Gives a native op its derivatives: the first from its own backward pass, and all others from plain PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _any_requires_grad, _are_functorch_transforms_active, is_grad_enabled
from torch._C._functorch import unwrap_if_dead
from torch.compiler import is_dynamo_compiling

from .autocast import without_autocast
from .fallback import report_fallback
from .tracing import is_batch_of_gradients, is_exporting, is_transformed

_UNSUITED = "the kernels have no second derivatives, and take no batch of gradients"


def differentiable(op: str, node: Any, bare: Callable[..., Any]) -> Callable[..., Any]:
    """A function that calls `bare` if no gradient is needed, and else the `torch.autograd.Function` `node`.

    The node's `backward` may use native ops. Where that pass is itself differentiated or mapped over, one of these
    static methods takes its place:

    - `replay(ctx, *saved_tensors)` computes the results again in plain PyTorch, and autograd does the rest. The
      arguments that can have a gradient must come first, and be saved first, in the same order.
    - `plain_backward(ctx, *grads)` is the backward pass in plain PyTorch, for a node that doesn't save its arguments.
    """
    native_backward, apply = node.backward, super(torch.autograd.Function, node).apply

    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        if is_dynamo_compiling() or not (
            torch.is_grad_enabled() or is_transformed() or any(map(is_batch_of_gradients, grads))
        ):
            return native_backward(ctx, *grads)
        report_fallback(f"{op}'s backward pass", _UNSUITED)
        return _replayed(node.replay, ctx, grads) if hasattr(node, "replay") else node.plain_backward(ctx, *grads)

    def run(*arguments: Any) -> Any:
        if is_dynamo_compiling():
            # An exported program would run a node without gradients. A bare op refuses them.
            if not needs_gradient(*arguments) or is_exporting():
                return bare(*arguments)
            return node.apply(*[_alias(one) for one in arguments])  # Dynamo refuses one tensor twice
        if not (is_grad_enabled() and _any_requires_grad(*arguments)):
            return bare(*arguments)
        if _are_functorch_transforms_active():
            return node.apply(*arguments)
        # The rest of `Function.apply`: a tensor that has outlived its transform still has a wrapper.
        return apply(*[unwrap_if_dead(one) if type(one) is Tensor else one for one in arguments])

    node.backward = staticmethod(backward)
    return run


def _alias(argument: Any) -> Any:
    return argument.view_as(argument) if isinstance(argument, Tensor) else argument


def _replayed(replay: Callable[..., Any], ctx: Any, grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    recorded, saved = torch.is_grad_enabled(), ctx.saved_tensors
    with without_autocast(saved[0]):
        with torch.enable_grad():
            # Through aliases, an argument gets none of the gradient of another that was computed from it.
            saved = [_alias(tensor) for tensor in saved]
            results = replay(ctx, *saved)
        pairs = zip(results if isinstance(results, tuple) else (results,), grads, strict=True)
        given = [(result, grad) for result, grad in pairs if grad is not None and result.requires_grad]
        wanted = [saved[place] for place, needed in enumerate(ctx.needs_input_grad) if needed]
        outputs, cotangents = [result for result, _ in given], [grad for _, grad in given]
        found = iter(torch.autograd.grad(outputs, wanted, cotangents, create_graph=recorded, allow_unused=True))
    return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


def needs_gradient(*arguments: Any) -> bool:
    if not torch.is_grad_enabled():
        return False
    if is_dynamo_compiling():
        return any(isinstance(one, Tensor) and one.requires_grad for one in arguments)
    return torch._C._any_requires_grad(*arguments)


def allow_missing_grads(ctx: Any) -> None:
    """In `forward`: an unused result's gradient may arrive as None, instead of zeros."""
    if not is_dynamo_compiling():
        ctx.set_materialize_grads(False)


def release_saved(ctx: Any) -> None:
    """In `backward`: unless the graph is retained, each saved tensor is freed as soon as the caller drops it."""
    if not is_dynamo_compiling():
        ctx.maybe_clear_saved_tensors()


def mark_written(*tensors: Tensor | None) -> None:
    """Autograd doesn't see a native op write, and would use a saved tensor that has changed."""
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version([tensor for tensor in tensors if tensor is not None])
