"""Masks and attention inside a captured step.

A model looks both up by name, in two of transformers' interfaces. Those are wrapped, and change only inside a step.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.flash_attention import flash_attention_forward
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from .._hooks import wrap
from ..attention.adapter import is_sink_attention
from ..attention.forward import unwrapped
from ..calls import is_cast_by_autocast
from ..deferred import value_of
from ..during import DuringCall
from ..plans import Forward
from ..switch import apart
from .rings import Ring, Stored, UnreplayableError

_running: DuringCall["Attention"] = DuringCall()


class Attention:
    """That of one run of a step.

    Args:
        kernel: the attention kernel's package, or None.
        padding: bool [batch, positions], which the model gets as its `attention_mask`, or None.
        takes_static: whether the model declares that it works with a static cache.
    """

    def __init__(self, kernel: Any, rings: Sequence[Ring], padding: Tensor | None, *, takes_static: bool) -> None:
        self._kernel, self._padding = kernel, padding
        self._rings = {id(ring.keys): ring for ring in rings}
        self._may_recompute = takes_static and not any(ring.is_sliding for ring in rings)  # type: ignore[attr-defined]
        self._masks: list[tuple[Tensor, Tensor]] = []  # each as the model has it, and as bool [batch, slots]
        self._calls = 0

    def call(self, forward: Forward, /, **inputs: Any) -> Any:
        _install()
        rings = self._rings.values()
        for ring in rings:
            ring.new, ring.updates = None, 0
        outputs = _running.call(self, forward, **inputs)
        if self._calls < len(rings) or any(ring.updates != 1 for ring in rings):
            raise UnreplayableError("its attention does not go through transformers' interface")
        for ring in rings:
            ring.store()
        return outputs

    def make_mask(self, name: str, **request: Any) -> Tensor:
        """The model's own rule, asked about the position that each slot holds."""
        batch, slots = request["batch_size"], request["kv_length"]
        ring = next((ring for ring in self._rings.values() if ring.capacity == slots), None)
        is_usual = not request.get("use_vmap") and "allow_is_bidirectional_skip" not in request
        if (
            ring is None
            or not is_usual
            or request["q_length"] != 1
            or not _is_same(request["attention_mask"], self._padding)
        ):
            raise UnreplayableError("it makes a mask by rules of its own")
        position = ring.position.view(1, 1, 1, 1)
        numbers = torch.arange(max(batch, slots), device=position.device)
        held = position - (position - numbers[:slots]) % slots
        known = held.clamp_min(0)
        seen = (held >= 0) & request["mask_function"](numbers[:batch].view(-1, 1, 1, 1), numbers[:1], position, known)
        if self._padding is not None:
            with torch._C.DisableTorchFunction():
                seen = seen & self._padding.index_select(1, known.flatten())[:, None, None]
        mask = seen = seen.expand(batch, 1, 1, slots).contiguous()
        if name != "sdpa":
            mask = torch.full_like(seen, torch.finfo(request["dtype"]).min, dtype=request["dtype"]).masked_fill_(
                seen, 0
            )
        self._masks.append((mask, seen[:, 0, 0]))
        return mask

    def attend(
        self,
        stock: Forward,
        layer: Any,
        query: Tensor,
        key: Any,
        value: Any,
        attention_mask: Any,
        *args: Any,
        **options: Any,
    ) -> Any:
        self._calls += 1
        seen = next((seen for mask, seen in self._masks if mask is attention_mask), None)
        if seen is None or options.get("position_bias") is not None:
            raise UnreplayableError("its attention has a mask or a bias of its own")
        keys, values = (one.tensor if type(one) is Stored else one for one in (key, value))
        ring = self._rings.get(id(keys))
        if ring is None or values is not ring.values:
            if not self._may_recompute:
                raise UnreplayableError("its attention computes its keys from the cache")
        elif not args and self._is_native(query, ring) and _has_usual_formula(stock, layer, options):
            k, v = (None, None) if ring.new is None else (one[:, :, 0] for one in ring.new)
            ring.new, sinks = None, None if stock is sdpa_attention_forward else getattr(layer, "sinks", None)
            out = self._kernel.decode_attention(
                query[:, :, 0], k, v, keys, values, ring.position, sinks=sinks, key_mask=seen, scale=options["scaling"]
            )
            return out[:, None], None
        return stock(layer, query, value_of(key), value_of(value), attention_mask, *args, **options)

    def _is_native(self, query: Any, ring: Ring) -> bool:
        if self._kernel is None or type(query) is not Tensor or not self._kernel.decoding.takes(query):
            return False
        if query.shape[2] != 1 or is_cast_by_autocast(query.device, query.dtype):
            return False
        tensors = ring.keys, ring.values, *(ring.new or ())
        return all((one.dtype, one.shape[3]) == (query.dtype, query.shape[3]) for one in tensors)


def _has_usual_formula(stock: Forward, layer: Any, options: dict[str, Any]) -> bool:
    if options.get("dropout") or options.get("softcap") or not isinstance(options.get("scaling"), float | int):
        return False
    return stock is sdpa_attention_forward or _is_usual(unwrapped(stock), getattr(layer, "sinks", None) is not None)


@cache
def _is_usual(eager: Forward, has_sinks: bool) -> bool:
    return apart(partial(is_sink_attention, eager, has_sinks))


@cache
def _install() -> None:
    wrap(AttentionInterface, "get_interface", _attention_for)
    wrap(AttentionMaskInterface, "__getitem__", _masks_for)


def _attention_for(original: Forward, interface: Any, name: str, default: Forward) -> Any:
    stock = original(interface, name, default)
    if (running := _running.get()) is None:
        return stock
    if getattr(stock, "func", stock) is flash_attention_forward:  # It takes no mask, and computes what eager does.
        stock = default
    if stock is not default and stock is not sdpa_attention_forward:
        raise UnreplayableError(f"its attention is {name}, not transformers' sdpa, eager or flash attention")
    return partial(running.attend, stock)


def _masks_for(original: Forward, interface: Any, name: str) -> Any:
    running = _running.get()
    return original(interface, name) if running is None else partial(running.make_mask, name)


def _is_same(one: Any, padding: Tensor | None) -> bool:
    """The mask, or a view of all of it."""
    if padding is None or type(one) is not Tensor or one.dtype != torch.bool:
        return one is padding
    return one.data_ptr() == padding.data_ptr() and one.shape == padding.shape


class UnreadMask(TorchFunctionMode):
    """A step's mask is longer than the sequences, so only `Attention.make_mask` may compute anything from it."""

    def __init__(self, padding: Tensor) -> None:
        super().__init__()
        self._padding = padding

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor) and not _is_same(result, self._padding):
            given = [*args, *(kwargs or {}).values()]
            given += tree_leaves([one for one in given if isinstance(one, list | tuple)])
            if any(_is_same(one, self._padding) for one in given):
                raise UnreplayableError("it reads the attention mask itself")
        return result
