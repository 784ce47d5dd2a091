"""Runs transformers' loss function as it is, up to its call of `cross_entropy`, which an op then takes."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin

from .. import probes
from ..deferred import Deferred
from ..forwards import stock_forward

# It gets the labels in the shape of the tokens, and `cross_entropy`'s options.
Fused = Callable[..., Tensor]
_OPTIONS = {"ignore_index", "reduction", "label_smoothing"}


def has_stock_loss(model: nn.Module) -> bool:
    """Whether it is a language model whose `forward`, stock or ours, uses transformers' seam for the loss."""
    if not isinstance(model, GenerationMixin):
        return False
    forward = stock_forward(type(model))
    is_known = probes.is_stock_code(forward) or str(forward.__module__).startswith("hub_kernels.models.")
    return is_known and "loss_function" in inspect.unwrap(forward).__code__.co_names


class FusedLoss(NamedTuple):
    """Stands for a model's `loss_function`. `fused_for(logits)` gives the op for those logits, or None."""

    stock: Callable[..., Any]
    fused_for: Callable[[Any], Fused | None]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        logits = args[0] if args else kwargs.get("logits")
        if (fused := self.fused_for(logits)) is None:
            return self.stock(*args, **kwargs)
        scores = _Scores(logits, fused)
        return self.stock(scores, *args[1:], **kwargs) if args else self.stock(**kwargs | {"logits": scores})


def is_fusable(loss_function: Any) -> bool:
    return isinstance(loss_function, FusedLoss) or probes.is_stock_code(loss_function)


class _Scores(Deferred):
    """Logits on their way to the loss: maybe in fp32, and maybe with all tokens in one axis."""

    def __init__(self, logits: Any, fused: Fused, is_float: bool = False, is_flat: bool = False) -> None:
        self.logits, self.fused, self.is_float, self.is_flat = logits, fused, is_float, is_flat
        self.device = logits.device

    def compute(self) -> Tensor:
        logits: Tensor = self.logits.float() if self.is_float else self.logits
        return logits.view(-1, logits.shape[-1]) if self.is_flat else logits

    def float(self) -> Any:
        return _Scores(self.logits, self.fused, True, self.is_flat) if self.is_pending() else self.value().float()

    def view(self, *shape: Any) -> Any:
        if shape != (-1, self.logits.shape[-1]) or not self.is_pending():
            return self.value().view(*shape)
        return _Scores(self.logits, self.fused, self.is_float, True)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = {name: one for name, one in (kwargs or {}).items() if one is not None}
        if function is F.cross_entropy and len(args) == 2 and options.keys() <= _OPTIONS and _fits(*args):
            scores, labels = args
            loss = scores.fused(labels.view(scores.logits.shape[:-1]), **options)
            return loss.view(-1) if loss.ndim else loss
        return super().__torch_function__(function, types, args, kwargs)


def _fits(scores: Any, labels: Any) -> bool:
    if not (type(scores) is _Scores and scores.is_float and scores.is_flat and scores.is_pending()):
        return False
    tokens = scores.logits.shape[:-1].numel()
    return type(labels) is Tensor and labels.dtype == torch.int64 and labels.shape == (tokens,)
