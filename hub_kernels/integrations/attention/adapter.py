"""Recognises attention with sinks, and the decoder around it.

A layer keeps its `forward`, which looks `eager_attention_forward` up among its module's names. We wrap that.
"""

import inspect
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..forwards import stock_forward
from ..plans import Plan, has_plan
from . import masks
from .forward import EAGER, PLAN, stock_attention, wrap_attention

_PARAMETERS = ("module", "query", "key", "value", "attention_mask", "scaling", "dropout")
_DECODER = Plan("", masks.call_decoder)


def recognise(module: Any) -> Plan | None:
    if isinstance(module, PreTrainedModel):
        return _DECODER if _is_decoder(module) else None
    if not any("sinks" in names for names in (module._parameters, module._buffers, vars(module))):
        return None
    forward = inspect.unwrap(stock_forward(type(module)))
    if EAGER not in forward.__code__.co_names or EAGER not in forward.__globals__:
        return None
    names = forward.__globals__
    if not getattr(module, "is_causal", False):
        return _stock("it is not causal")
    if not _passes_masks_on(names, getattr(module, "config", None)):
        return _stock("it picks its keys by rules of its own")
    if not is_sink_attention(stock_attention(names), module.sinks is not None):
        return _stock("its eager attention computes something else")
    wrap_attention(names)
    masks.hook_masks()
    return PLAN


def _stock(reason: str) -> Plan:
    return Plan("attention", obstacle=lambda layer: reason)


def _is_decoder(model: PreTrainedModel) -> bool:
    if not model._supports_flash_attn or any(isinstance(child, PreTrainedModel) for child in model.children()):
        return False
    return any(has_plan(module, PLAN) for module in model.modules())


def _passes_masks_on(names: dict[str, Any], config: Any) -> bool:
    """A model that declares flash attention has layers that need no tensor for a mask, and that add no keys."""
    models = [kind for kind in list(names.values()) if isinstance(kind, type) and issubclass(kind, PreTrainedModel)]
    return any(kind._supports_flash_attn and isinstance(config, kind.config_class or ()) for kind in models)


class _Layer:
    """All that the function may know of its layer."""

    num_key_value_groups, training = 2, False

    def __init__(self, sinks: Tensor | None) -> None:
        self.sinks = sinks

    def __getattr__(self, name: str) -> Any:
        raise LookupError(name)  # which no default of `getattr` hides


@cache
def is_sink_attention(eager: Callable[..., Any], has_sinks: bool) -> bool:
    """The last head's scores are large, to show a cap. Any keyword that the function names gets a useless value."""
    parameters = inspect.signature(eager, follow_wrapped=False).parameters.values()
    if tuple(one.name for one in parameters if one.kind is not one.VAR_KEYWORD) != _PARAMETERS:
        return False
    generator = torch.Generator().manual_seed(0)
    q, k, v, sinks = (
        torch.randn(shape, generator=generator, dtype=torch.float32)
        for shape in ((2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8), (4,))
    )
    q[:, -1] *= 30
    mask = q.new_full((1, 1, 5, 7), torch.finfo(q.dtype).min).triu(3)
    scores = 0.3 * q @ k.repeat_interleave(2, 1).mT + mask
    total = scores.logsumexp(-1, True).logaddexp(sinks[:, None, None] if has_sinks else q.new_tensor(-math.inf))
    expected = ((scores - total).exp() @ v.repeat_interleave(2, 1)).transpose(1, 2)

    constants = eager.__code__.co_consts
    keywords = {name: object() for name in constants if isinstance(name, str) and name not in _PARAMETERS}
    try:
        out, _ = eager(_Layer(sinks if has_sinks else None), q, k, v, mask, scaling=0.3, dropout=0.0, **keywords)
        return bool(out.shape == expected.shape and out.dtype == q.dtype and (out - expected).abs().max() < 1e-4)
    except Exception:
        return False
