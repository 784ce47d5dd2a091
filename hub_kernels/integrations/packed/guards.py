"""Tells PEFT, DDP, FSDP2 and transformers about packed weights, where they would change or miscount them."""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import distributed, nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import PreTrainedModel

from .._hooks import wrap
from ..lora.terms import innermost
from ..plans import slot_of
from .places import packed_weights
from .tensor import PackedTensor, expand


@cache
def install() -> None:
    """The hooks stay, and do nothing to other models."""
    register_module_module_registration_hook(_on_new_layer)
    wrap(PreTrainedModel, "get_memory_footprint", _true_footprint)
    if distributed.is_available():
        from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

        wrap(nn.parallel.DistributedDataParallel, "__init__", _without_broadcast)
        wrap(FSDPParam, "__init__", _unless_packed)


def _true_footprint(count: Callable[..., int], model: Any, *args: Any, **kwargs: Any) -> int:
    spared = sum(weight.numel() * weight.element_size() - weight.nbytes for *_, weight in packed_weights(model))
    return count(model, *args, **kwargs) - spared


def _on_new_layer(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Every kind of adapter in PEFT wraps its layer under this name."""
    kind: type = type(parent)
    if name == "base_layer" and child is not None and hasattr(kind, "merge") and packed_weights(child):
        _watch_merges(kind)


@cache
def _watch_merges(kind: type) -> None:
    wrap(kind, "merge", _merge_unpacked)


def _merge_unpacked(merge: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Rounded to the codes' coarse steps, most of an update would be lost."""
    base, name = innermost(layer), getattr(layer, "parameter_name", "weight")
    if isinstance(base._parameters.get(name), PackedTensor):
        expand(base, name)
        if slot := slot_of(base):
            slot.mark_stale()
    return merge(layer, *args, **kwargs)


def _without_broadcast(init: Callable[..., None], ddp: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    """Each rank has read the same packed weights, and they never change."""
    if names := [name for name, *_ in packed_weights(module)]:
        others = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
        module._ddp_params_and_buffers_to_ignore = sorted({*others, *names})
    init(ddp, module, *args, **kwargs)


def _unless_packed(init: Callable[..., None], sharded: Any, param: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(param, PackedTensor):
        raise NotImplementedError(
            "FSDP2 can't shard packed weights. Use DDP, in which each rank holds all of them, packed. "
            "Or pass them to fully_shard as ignored_params, or expand them first with model.dequantize()"
        )
    init(sharded, param, *args, **kwargs)
