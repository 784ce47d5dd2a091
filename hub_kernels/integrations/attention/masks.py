"""Gives a decoder's layers a description of each causal mask, in place of a tensor with a value for every score.

Each mask of eager attention comes from one function of `AttentionMaskInterface`, which is wrapped.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import eager_mask, prepare_padding_mask

from ...packing import MARKS, Packing, is_readable, may_have
from ..during import DuringCall
from ..packing.attention import hook_under_narrowing
from ..plans import Forward

_running: DuringCall[tuple[Any, bool]] = DuringCall()  # the decoder's config, and whether it may have marks of packing


class CausalMask:
    """A mask as `sink_attention` takes it. For any other use, such as a hook's, it acts like the stock tensor.

    Attributes:
        batch, queries, keys: the sizes of that tensor.
        used: how many keys there are up to the last query's. A static cache has room for more.
        options: the op's keywords.
        is_plain: whether there is neither padding nor packing.
    """

    def __init__(
        self, sizes: tuple[int, int, int, int], options: dict[str, Any], empty: Tensor, make: Callable[[], Tensor]
    ) -> None:
        self.batch, self.queries, self.keys, self.used = sizes
        self.options, self.is_plain = options, len(options) == 1
        self._empty, self._make = empty, make  # The first has the tensor's dtype and device.
        self._dense: Tensor | None = None

    def dense(self) -> Tensor:
        if is_compiling():  # A checkpointed part of a graph may change nothing outside it.
            return self._make()
        if self._dense is None:
            self._dense = self._make()
        return self._dense

    def to(self, *args: Any, **kwargs: Any) -> "CausalMask":
        """With a device map, accelerate moves a layer's arguments by this method."""
        empty = self._empty.to(*args, **kwargs)
        if (empty.device, empty.dtype) == (self._empty.device, self._empty.dtype):
            return self
        options = {name: one.to(empty.device) if isinstance(one, Tensor) else one for name, one in self.options.items()}
        return CausalMask(
            (self.batch, self.queries, self.keys, self.used), options, empty, lambda: self.dense().to(empty)
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense(), name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.dense().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dense().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, function: Forward, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return function(*args, **kwargs)


def _operator(name: str) -> Forward:
    return lambda mask, *others: getattr(mask.dense(), name)(*others)


for _name in ("getitem", "eq", "ne", "lt", "le", "gt", "ge", "neg", "add", "radd", "sub", "rsub", "mul", "rmul"):
    setattr(CausalMask, f"__{_name}__", _operator(f"__{_name}__"))


def call_decoder(model: Any, stock: Forward, /, *args: Any, **kwargs: Any) -> Any:
    config = model.config
    if kwargs.get("output_attentions", config.output_attentions):
        return stock(model, *args, **kwargs)
    is_marked = len(args) > 2 or any(kwargs.get(name) is not None for name in MARKS)  # The ids and mask come first.
    return _running.call((config, is_marked), stock, model, *args, **kwargs)


def hook_masks() -> None:
    """The hook stays, and does nothing outside `call_decoder`."""
    hook_under_narrowing("eager", eager_mask, _make_mask)


def _make_mask(*args: Any, **request: Any) -> Any:
    running = _running.get()
    if running is None or args or request.get("config") is not running[0]:
        return eager_mask(*args, **request)
    mask = _described(request, *running)
    return eager_mask(**request) if mask is None else mask


def _described(request: dict[str, Any], config: Any, is_marked: bool) -> CausalMask | None:
    """Outside a graph this waits for the device, to spare every layer the work for padding that isn't there."""
    batch, queries, keys = request["batch_size"], request["q_length"], request["kv_length"]
    first_query, first_key, window = request["q_offset"], request["kv_offset"], request.get("local_size")
    if request.get("use_vmap") or "allow_is_bidirectional_skip" in request:  # The first comes with a rule of one's own.
        return None
    if window is not None and window == getattr(config, "attention_chunk_size", None):
        return None
    if isinstance(first_query, Tensor) or not 0 < queries <= (used := first_query + queries - first_key) <= keys:
        return None

    empty = torch.empty(0, dtype=request["dtype"], device=request["device"])
    options: dict[str, Any] = {"window": window}
    # Only a plain causal rule may be skipped. But in a graph, transformers takes any positions for marks of packing.
    if not request.get("allow_is_causal_skip") and (is_marked or is_readable(empty)):
        packing = _packing_of(request) if used == queries and is_readable(empty) else None
        if packing is None:
            return None
        options["cu_seqlens"], options["max_seqlen"] = packing.flattened()
    if (tokens := prepare_padding_mask(request.get("attention_mask"), keys, first_key)) is not None:
        if tokens.dim() != 2 or tokens.shape[0] != batch:
            return None
        tokens = tokens[:, first_key : first_key + used]
        if may_have(~tokens):
            options["key_mask"] = tokens
    return CausalMask((batch, queries, keys, used), options, empty, partial(eager_mask, **request))


def _packing_of(request: dict[str, Any]) -> Packing | None:
    """The rule has both our reading of the marks and transformers' own. A first token doesn't see its neighbour.

    None if a token sees the next one, which packing never makes it do.
    """
    rule, device, batch = request["mask_function"], request["device"], request["batch_size"]
    rows = torch.arange(batch, device=device)[:, None]
    later = torch.arange(1, request["q_length"], device=device)[None] + request["q_offset"]
    if may_have(rule(rows, rows[:1], later - 1, later)):
        return None
    return Packing(F.pad(~rule(rows, rows[:1], later, later - 1).expand(batch, -1), (1, 0)))
