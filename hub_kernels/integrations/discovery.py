"""Finds transformers' models: a new one when it is built, and any other when it is called."""

from collections.abc import Callable, Iterator
from functools import cache, wraps
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from transformers import PreTrainedModel
from transformers.quantizers.base import HfQuantizer

from ..ops._loading import expected_kernels
from . import experts_name
from ._hooks import wrap
from .forwards import watch_forward
from .plans import Forward
from .switch import update


@cache
def install() -> None:
    """The hooks stay, and change no model's behaviour while nothing is enabled."""
    experts_name.install()
    PreTrainedModel._update_kernel_slots = _update_kernel_slots  # type: ignore[attr-defined]
    wrap(PreTrainedModel, "post_init", _built)
    wrap(HfQuantizer, "postprocess_model", _quantised)
    for name in ("__call__", "__getstate__", "_replicate_for_data_parallel"):
        setattr(PreTrainedModel, name, _updating(_inherited(name)))
    for kind in set(_subclasses(PreTrainedModel)):
        watch_forward(kind, _updating)  # PEFT, and a model that is already compiled, go round `__call__`


def _subclasses(kind: type[nn.Module]) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _inherited(name: str) -> Forward:
    """Looked up at each call, since tracers replace `nn.Module.__call__` for a while."""

    @wraps(getattr(nn.Module, name), updated=())
    def method(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(PreTrainedModel, model), name)(*args, **kwargs)

    return method


def _updating(method: Forward) -> Forward:
    @wraps(method)
    def updating(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if compiling := is_dynamo_compiling():
            model._update_kernel_slots()
        slot = model._kernel_slot
        if slot is None or slot.stale:  # in a graph, this is the guard
            update(model)
        if compiling:
            return method(model, *args, **kwargs)
        token = expected_kernels.set(model._kernel_slot.kernels_of_model)
        try:
            return method(model, *args, **kwargs)
        finally:
            expected_kernels.reset(token)

    return updating


def _update_kernel_slots(model: Any) -> bool:
    slot = model._kernel_slot
    if slot is None or slot.stale:
        update(model)
    if torch._guards.TracingContext.try_get():  # the tracer loads the kernels, and nothing marks its end
        expected_kernels.set(model._kernel_slot.kernels_of_model)
    return True


# Dynamo calls it for real, and the graph holds nothing of it. Only a method gets the real model in every version.
_update_kernel_slots._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _built(original: Callable[..., None], model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    watch_forward(type(model), _updating)
    update(model)


def _quantised(original: Callable[..., Any], quantizer: HfQuantizer, model: nn.Module, **kwargs: Any) -> Any:
    result = original(quantizer, model, **kwargs)
    update(model, everything=True)
    return result
