"""The adapter that takes a language model's loss from its logits as they are, with no copy in fp32."""

from functools import partial
from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_compiling

from ..calls import TRACED, native_for
from ..deferred import View
from ..plans import Forward, Plan, note_stock_call
from .scores import Fused, FusedLoss, has_stock_loss, is_fusable


def recognise(module: nn.Module) -> Plan | None:
    return Plan("rowwise", _run) if has_stock_loss(module) else None


def _run(model: Any, stock: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("labels") is None:
        return stock(model, *args, **kwargs)
    if is_compiling() or not is_fusable(loss_function := model.loss_function):
        note_stock_call(model, TRACED if is_compiling() else "its loss_function has been replaced")
        return stock(model, *args, **kwargs)
    return stock(View(model, {"loss_function": FusedLoss(loss_function, partial(_fused_for, model))}), *args, **kwargs)


def _fused_for(model: nn.Module, logits: Any) -> Fused | None:
    package = native_for(model, logits) if type(logits) is Tensor else None
    if package is None:
        return None
    # The backward pass reads the logits, and a program may write to its outputs before that.
    is_saved = logits.requires_grad and is_grad_enabled()
    return lambda labels, **options: package.cross_entropy(logits.clone() if is_saved else logits, labels, **options)
