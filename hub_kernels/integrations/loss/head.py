"""The adapter that computes a language model's loss straight from the input of its head."""

import weakref
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from ...plain import is_plain_module
from ..calls import TRACED, native_for
from ..deferred import View
from ..plans import Forward, Plan, note_stock_call
from .lazy import LazyLogits, Product, Step, lazy_logits
from .scores import Fused, FusedLoss, has_stock_loss, is_fusable


def recognise(module: Any) -> Plan | None:
    if not has_stock_loss(module):
        return None
    head = module.get_output_embeddings()
    name = next((name for name, child in module.named_children() if child is head), None)
    return None if name is None else Plan("gemm", partial(_run, name), covers=(name,), for_training=True)


def _run(name: str, model: Any, stock: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("labels") is None:
        return stock(model, *args, **kwargs)
    if reason := _obstacle(model, model._modules.get(name)):
        note_stock_call(model, reason)
        return stock(model, *args, **kwargs)
    head = _Head(model, model._modules[name])
    replaced = {name: head, "loss_function": FusedLoss(model.loss_function, head.fused_for)}
    outputs = stock(View(model, replaced), *args, **kwargs)
    head.seal()
    return outputs


def _obstacle(model: Any, linear: Any) -> str:
    if is_compiling():
        return TRACED
    if not is_fusable(model.loss_function):
        return "its loss_function has been replaced"
    if not is_plain_module(linear, nn.Linear) or type(linear.weight) is not nn.Parameter:
        return "a head with hooks, an adapter or a special weight computes all logits"
    if linear.weight.is_cuda and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph computes all logits"
    return ""


class _Head:
    """Stands for the head in one call of the model."""

    def __init__(self, model: nn.Module, linear: Any) -> None:
        self.model, self.linear = model, linear
        self.package: Any = None
        self.operands: tuple[Any, ...] = ()
        self.product: Any = lambda: None
        # FSDP frees the weight after the backward pass, frozen or not.
        self.may_change = linear.weight.requires_grad or getattr(linear, "_is_fsdp_managed_module", False)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.linear, name)

    def __call__(self, x: Any) -> Any:
        if self.operands or type(x) is not Tensor or x.ndim < 2 or x.device != self.linear.weight.device:
            return self.linear(x)
        weight, device = self.linear.weight, x.device.type
        is_autocast = torch.is_autocast_enabled(device) and torch.float64 not in (x.dtype, weight.dtype)
        dtype = torch.get_autocast_dtype(device) if is_autocast else weight.dtype
        # Logits that are smaller than a copy of the weight are the least that can be held.
        is_small = x.numel() <= self.may_change * x.shape[-1] ** 2
        is_odd = x.shape[-1] != weight.shape[1] or not (is_autocast or x.dtype is dtype)
        if is_small or is_odd or (x.is_cuda and dtype is torch.float32):
            return self.linear(x)
        if (package := native_for(self.model, x, "gemm")) is None:
            return self.linear(x)
        x, weight, bias = (None if one is None else one.to(dtype) for one in (x, weight, self.linear.bias))
        product = Product(x, weight, bias)
        self.package, self.operands, self.product = package, (x, weight, bias), weakref.ref(product)
        return lazy_logits(x, weight, bias, product)

    def fused_for(self, logits: Any) -> Fused | None:
        if type(logits) is not LazyLogits or not logits.is_pending() or logits.memory.product is not self.product():
            return None
        options = _scale_and_cap(logits.memory.steps)
        return None if options is None else partial(self._loss, logits, *options)

    def _loss(self, logits: LazyLogits, scale: float, cap: float | None, labels: Tensor, **options: Any) -> Tensor:
        x, weight, bias = self.operands
        loss: Tensor = self.package.linear_cross_entropy(x, weight, labels, bias=bias, scale=scale, cap=cap, **options)
        return _Either.apply(loss, logits, labels, options) if loss.requires_grad and logits.requires_grad else loss

    def seal(self) -> None:
        """After the loss, whose scratch memory is free by then. Autocast's cast of the weight is a copy already."""
        if (product := self.product()) is not None:
            product.seal(self.may_change and self.operands[1] is self.linear.weight)


def _scale_and_cap(steps: tuple[Step, ...]) -> tuple[float, float | None] | None:
    """The steps as `cap * tanh(scale * logits / cap)` or as `scale * logits`, if they can be put so."""
    factors = [1.0]  # before each tanh, and after the last
    for op, args in steps:
        if op is torch.tanh:
            factors.append(1.0)
        elif op in (torch.mul, torch.div):
            if not 1e-30 < args[0] < 1e30:
                return None
            factors[-1] *= args[0] if op is torch.mul else 1 / args[0]
    if len(factors) == 1:
        return factors[0], None
    return (factors[0] * factors[1], factors[1]) if len(factors) == 2 else None


class _Either(torch.autograd.Function):
    """Sends the loss's gradient to the fused op, unless the program wants to see it, or change it, at the logits."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: LazyLogits, labels: Tensor, options: dict[str, Any]) -> Tensor:
        ctx.logits, ctx.watched = weakref.ref(logits), logits.watched
        ctx.labels, ctx.options, ctx.fused = labels, options, loss.grad_fn
        ctx.set_materialize_grads(False)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        lazy = ctx.logits()
        if grad is None or lazy is None or (not ctx.watched and torch._C._will_engine_execute_node(ctx.fused)):
            return grad, None, None, None
        recorded = torch.is_grad_enabled()
        with torch.enable_grad():
            logits = lazy.flatten(0, -2)
            loss = F.cross_entropy(logits.float(), ctx.labels.flatten(), **ctx.options)
            (grad_logits,) = torch.autograd.grad(loss, logits, grad.view(loss.shape), create_graph=recorded)
        return None, grad_logits.view(lazy.shape), None, None
