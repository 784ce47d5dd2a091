"""The adapter that computes a language model's loss straight from the input of its head."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ...plain import is_plain_module
from ..calls import TRACED, native_for
from ..deferred import View
from ..plans import Forward, Plan, note_stock_call
from . import gradients, habit
from .lazy import LazyLogits
from .product import Product, Step, is_frozen
from .scores import Fused, FusedLoss, has_stock_loss, is_fusable

_FEW_TOKENS = 64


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
        self.is_frozen = is_frozen(linear)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.linear, name)

    def __call__(self, x: Any) -> Any:
        linear = self.linear
        if self.operands or type(x) is not Tensor or x.ndim < 2 or x.device != linear.weight.device:
            return linear(x)
        weight, device, tokens = linear.weight, x.device.type, x.shape[:-1].numel()
        is_autocast = torch.is_autocast_enabled(device) and torch.float64 not in (x.dtype, weight.dtype)
        dtype, width = torch.get_autocast_dtype(device) if is_autocast else weight.dtype, weight.shape[1]
        # A few logits cost less than watching the weight, and up to `width` of them are smaller than its copy.
        is_small = tokens <= (min(_FEW_TOKENS, width // 8) if self.is_frozen else width)
        if is_small or x.shape[-1] != width or not (is_autocast or x.dtype is dtype):
            return linear(x)
        if x.is_cuda and dtype is torch.float32:
            note_stock_call(self.model, "on a GPU, a head in float32 computes all logits")
            return linear(x)
        if (package := native_for(self.model, x, "gemm")) is None or (call := habit.next_call(linear, tokens)) is None:
            return linear(x)
        x, weight, bias = x.to(dtype), weight.to(dtype), None if linear.bias is None else linear.bias.to(dtype)
        product = Product(x, weight, bias, call)
        self.package, self.operands, self.product = package, (x, weight, bias), weakref.ref(product)
        return gradients.Logits.apply(x, weight, bias, product)

    def fused_for(self, logits: Any) -> Fused | None:
        product = logits.memory.product if type(logits) is LazyLogits else None
        if product is None or product is not self.product():
            return None
        options = _scale_and_cap(logits.memory.steps)
        return None if options is None else partial(self._loss, logits, *options)

    def _loss(self, logits: LazyLogits, scale: float, cap: float | None, labels: Tensor, **options: Any) -> Tensor:
        x, weight, bias = self.operands
        loss: Tensor = self.package.linear_cross_entropy(x, weight, labels, bias=bias, scale=scale, cap=cap, **options)
        if loss.requires_grad and logits.requires_grad:
            loss = gradients.Loss.apply(loss, logits, options, x, weight, bias, labels)
        return loss

    def seal(self) -> None:
        """After the loss, whose scratch memory is free by then."""
        if (product := self.product()) is not None:
            product.seal(self.linear.weight, self.is_frozen)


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
        elif args[0] is not torch.float32:
            return None
    if len(factors) == 1:
        return factors[0], None
    return (factors[0] * factors[1], factors[1]) if len(factors) == 2 else None
