"""The autograd nodes that put lazy logits where a head's real ones would be in the graph."""

import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .lazy import LazyLogits, Memory
from .product import Product, logits_of


class Logits(torch.autograd.Function):
    """Only a gradient that passes through the logits themselves comes this way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, product: Product) -> LazyLogits:
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        return LazyLogits(Memory(product), (*x.shape[:-1], len(weight)), x.dtype, x.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        (x, weight), rows, wanted = ctx.saved_tensors, grad.flatten(0, -2), ctx.needs_input_grad
        grad_weight = rows.T @ x.flatten(0, -2) if wanted[1] else None
        return grad @ weight if wanted[0] else None, grad_weight, rows.sum(0) if wanted[2] else None, None


class Loss(torch.autograd.Function):
    """Sends the loss's gradient to the fused op, unless the program may want to see it, or change it, at the logits."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: LazyLogits, options: dict[str, Any], *operands: Any) -> Tensor:
        ctx.save_for_backward(*operands)
        ctx.logits, ctx.watchers, ctx.steps = weakref.ref(logits), logits.watchers, logits.memory.steps
        ctx.options = options
        ctx.set_materialize_grads(False)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        unused = (None,) * 5
        # A pass that names its inputs, as `autograd.grad` does, won't say whether the logits are among them.
        may_be_named = ctx.logits() is not None and not torch.autograd._is_checkpoint_valid()
        if grad is None or not (ctx.watchers or may_be_named):
            return grad, None, *unused
        (x, weight, bias, labels), recorded = ctx.saved_tensors, torch.is_grad_enabled()
        logits = logits_of(x, weight, bias, ctx.steps)  # afresh, since the program may have written to its own
        with torch.enable_grad():
            loss = F.cross_entropy(logits.requires_grad_().flatten(0, -2).float(), labels.flatten(), **ctx.options)
            (grad_logits,) = torch.autograd.grad(loss, logits, grad.reshape(loss.shape), create_graph=recorded)
        return None, grad_logits, *unused
