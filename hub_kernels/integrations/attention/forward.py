"""What runs in place of a family's eager attention."""

from functools import wraps
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.nn.modules.module import _global_forward_hooks

from ...ops import sink_attention
from ...plain import is_plain_tensor
from ..plans import Forward, Plan, has_plan, note_stock_call
from .masks import CausalMask

EAGER = "eager_attention_forward"

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_BLIND_HOOKS = ("torch.", "transformers.")  # They shard a layer, or record its weights only for `output_attentions`.
# Eager attention writes `batch * heads * keys * (queries + head size)` values, the last term for its copies of
# shared keys. Below these numbers that is quicker than our Python, unless the op is one call of FlashAttention.
_LEAST_ON_CPU, _LEAST_ON_CUDA = 2**18, 2**25


def _obstacle(layer: Any) -> str:
    name = layer.config._attn_implementation
    return "" if name in ("eager", None) else f"the config has attn_implementation={name!r}"


PLAN = Plan("attention", obstacle=_obstacle)


_wrappers: WeakSet[Forward] = WeakSet()


def stock_attention(names: dict[str, Any]) -> Forward:
    """`names` are the globals of a layer's `forward`."""
    return unwrapped(names[EAGER])


def unwrapped(eager: Any) -> Forward:
    function: Forward = eager.__wrapped__ if eager in _wrappers else eager
    return function


def wrap_attention(names: dict[str, Any]) -> None:
    """The wrapper stays, and runs the stock function for any layer that is not switched."""
    if names[EAGER] not in _wrappers:
        names[EAGER] = _wrapper(names[EAGER], names)
        _wrappers.add(names[EAGER])


def _wrapper(eager: Forward, names: dict[str, Any]) -> Forward:
    @wraps(eager)
    def attend(
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        scaling: float,
        dropout: float = 0.0,
        **kwargs: Any,
    ) -> Any:
        mask = attention_mask
        if hasattr(module, "_kernel_slot") and has_plan(module, PLAN):
            reason = _why_stock(module, query, key, value, mask, dropout, kwargs)
            if not reason and names[EAGER] is not attend:
                reason = "its attention function has been replaced"
            if not reason:
                if mask.used != mask.keys:
                    key, value = key[:, :, : mask.used], value[:, :, : mask.used]
                out = sink_attention(query, key, value, module.sinks, scale=scaling, **mask.options)
                return out.transpose(1, 2), None
            note_stock_call(module, reason, "attention")
        if type(mask) is CausalMask:
            mask = mask.dense()
        return eager(module, query, key, value, mask, scaling, dropout, **kwargs)

    return attend


def _why_stock(layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout: float, kwargs: dict[str, Any]) -> str:
    batch, heads, queries, size = q.shape
    if type(mask) is not CausalMask or (batch, queries, k.shape[2]) != (mask.batch, mask.queries, mask.keys):
        if kwargs.get("output_attentions", layer.config.output_attentions):
            return "output_attentions is set"
        return "the mask is a whole tensor, as with a static cache or with marks of packing in a graph"
    if dropout and layer.training:
        return "attention_dropout is set"
    if layer._forward_hooks or _global_forward_hooks:
        hooks = (*layer._forward_hooks.values(), *_global_forward_hooks.values())
        if not all((getattr(hook, "__module__", None) or "").startswith(_BLIND_HOOKS) for hook in hooks):
            return "a hook may read the attention weights"
    dtype, is_cuda = q.dtype, q.is_cuda
    if dtype not in _DTYPES or not (is_cuda or q.is_cpu):
        return "the kernel takes floats of 16 and 32 bits, on the CPU and on CUDA"
    is_autocast = torch.is_autocast_enabled("cuda" if is_cuda else "cpu")
    if not (is_autocast or dtype == k.dtype == v.dtype):
        return "queries, keys and values differ in dtype"
    if not is_plain_tensor(q) or not (layer.sinks is None or is_plain_tensor(layer.sinks)):
        return "its tensors are quantised or distributed"
    is_one_call = is_cuda and mask.is_plain and size == v.shape[3] and (is_autocast or dtype != torch.float32)
    written = batch * heads * mask.keys * (queries if heads == k.shape[1] else queries + size)
    if not is_one_call and written < (_LEAST_ON_CUDA if is_cuda else _LEAST_ON_CPU):
        return "small ones, for which stock code is faster"
    return ""
