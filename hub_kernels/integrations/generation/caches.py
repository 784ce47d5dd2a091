"""The cache of a captured step: a twin of the caller's, whose tensors never move, and which borrows its contents."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import cache_utils as stock

from ..compat import empty_cache_layers
from .rings import Ring, UnreplayableError

_ATTENDING = (
    stock.DynamicLayer,
    stock.DynamicSlidingWindowLayer,
    stock.LinearAttentionAndFullAttentionLayer,
    stock.LinearAttentionAndSlidingWindowAttentionLayer,
)
_OTHERS = (stock.LinearAttentionLayer, *empty_cache_layers())
# The attributes of a cache or a layer that are no recurrent state.
_APART = ("layers", "keys", "values", "cumulative_length", "_sliding_window_tensor", "_is_user_defined")
_OF_RINGS = ("position", "capacity", "new", "updates")


def obstacle_in(given: Any) -> str:
    """A cache of another class may say by `suits_replay` that all its tensors are updated in place."""
    if getattr(given, "suits_replay", False):
        return ""
    if type(given) is not stock.DynamicCache:
        return f"its cache is a {type(given).__name__}" if given is not None else "it has no cache"
    if given.offloading or any(getattr(layer, "record_past", False) for layer in given.layers):
        return "its cache is offloaded, or records its past"
    odd = [type(layer).__name__ for layer in given.layers if type(layer) not in (*_ATTENDING, *_OTHERS)]
    return f"its cache has a {odd[0]}" if odd else ""


def _attends(layer: Any) -> bool:
    return isinstance(layer, _ATTENDING) and layer.keys is not None and layer.keys.ndim == 4


def length_of(given: Any) -> int | None:
    """The number of positions in its layers of attention, or None if it has none."""
    layers = list(filter(_attends, given.layers))
    lengths = {layer.get_seq_length() for layer in layers}
    if len(lengths) > 1 or any(layer.keys.shape[2] != layer.values.shape[2] for layer in layers):
        raise UnreplayableError("the layers of its cache have different lengths")
    return next(iter(lengths), None)


def _recurrent(holder: Any) -> dict[str, Any]:
    return {name: one for name, one in vars(holder).items() if name not in _APART and name not in _OF_RINGS}


def _leaves(given: Any) -> list[Any]:
    own = [one for one in vars(given).values() if isinstance(one, Tensor)]
    values = (one for layer in given.layers for one in _recurrent(layer).values())
    return own + [leaf for one in values for leaf in (tree_leaves(one) if isinstance(one, dict | tuple) else (one,))]


def form_of(given: Any) -> Hashable:
    """Caches of one form can use the same twin."""
    attending = filter(_attends, given.layers)
    heads = [(*one.shape[:2], one.shape[3], one.dtype) for layer in attending for one in (layer.keys, layer.values)]
    leaves = [(one.shape, one.dtype, one.device) if isinstance(one, Tensor) else one for one in _leaves(given)]
    return type(given), *map(type, given.layers), *heads, *leaves


@cache
def _ring_class(kind: type) -> type:
    return type(kind.__name__, (Ring, kind), {})


def _twin_class(layer: Any) -> type:
    kind: type = type(layer)
    return _ring_class(kind) if _attends(layer) else kind


def _copy_as(kind: Any, holder: Any) -> Any:
    twin = object.__new__(kind)
    vars(twin).update(vars(holder) | tree_map_only(Tensor, lambda one: one.detach().clone(), _recurrent(holder)))
    return twin


class Twin:
    """It has the form of a given cache, and the states that this has now.

    Attributes:
        cache: what the step is given.
        rings: by the index of their layer.
        position: the number of positions in them.
        states: the tensors of recurrent layers.
    """

    def __init__(self, given: Any, capacity: int, device: torch.device) -> None:
        self.position, self.rings = torch.zeros((), dtype=torch.int64, device=device), dict[int, Any]()
        self.cache = _copy_as(type(given), given)
        self.cache.layers = [_copy_as(_twin_class(layer), layer) for layer in given.layers]
        for index, layer in enumerate(self.cache.layers):
            if isinstance(layer, Ring):
                self.rings[index] = layer
                layer.position, layer.keys, layer.values = self.position, None, None
                layer.capacity = min(capacity, getattr(layer, "sliding_window", capacity))
        self.states = self._states_of(self.cache)

    def _states_of(self, given: Any) -> list[Tensor]:
        return [one for one in _leaves(given) if isinstance(one, Tensor) and one.device == self.position.device]

    def snapshot(self) -> list[Any]:
        """Unless a step leaves this as it is, the step keeps some state on the host."""
        device, layers = self.position.device, self.cache.layers
        tensors = [*_leaves(self.cache), *(getattr(one, name, None) for one in layers for name in ("keys", "values"))]
        return [(id(one), one.device != device and one._version) if isinstance(one, Tensor) else one for one in tensors]

    def size(self) -> int:
        rings = (one for ring in self.rings.values() for one in (ring.keys, ring.values))
        return sum(one.nbytes for one in (*rings, *self.states) if one is not None)

    def take_keys(self, given: Any, length: int) -> None:
        """One layer at a time, so that the cache is never in memory twice."""
        for index, ring in self.rings.items():
            ring.take(given.layers[index], length)

    def give_keys_back(self, given: Any, length: int, *, for_good: bool) -> None:
        for index, ring in self.rings.items():
            ring.give_back(given.layers[index], length, for_good=for_good)

    def copy_states(self, given: Any, *, back: bool = False) -> None:
        pairs = zip(self.states, self._states_of(given), strict=True)
        by_dtype: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = {}  # Torch copies each such list in one launch.
        for own, other in pairs:
            by_dtype.setdefault(own.dtype, []).append((other, own) if back else (own, other))
        for group in by_dtype.values():
            torch._foreach_copy_([to for to, _ in group], [source for _, source in group])


def lend(given: Any, length: Callable[[], int] | None, reclaim: Callable[[], None]) -> None:
    """While a twin has its contents, nearly any use of the cache first calls `reclaim`, which has to `end_loan`."""
    vars(given)["_loan"] = length, reclaim, len(given)
    kind: type = type(given)
    given.__class__ = _lent_class(kind)


def end_loan(given: Any) -> None:
    given.__class__ = type(given).__base__
    del given._loan


@cache
def _lent_class(kind: type) -> type:
    def get(given: Any, name: str) -> Any:
        """The first cases are what `generate` asks between two steps."""
        if name in ("__class__", "_is_user_defined", "_loan"):
            return object.__getattribute__(given, name)
        if name == "is_compileable":
            return False
        length, reclaim, _ = given._loan
        if name == "get_seq_length" and length is not None:
            return lambda layer_idx=0: length()
        reclaim()
        return getattr(given, name)

    return type(kind.__name__, (kind,), {"__getattribute__": get, "__len__": lambda given: given._loan[2]})
