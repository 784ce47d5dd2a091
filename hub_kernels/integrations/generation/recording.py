"""What stands for a graph on the CPU: the ops of a step, which are called again without the Python between them.

That Python is slow here too, because each product drives it out of the processor's caches.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .rings import UnreplayableError

_T = TypeVar("_T")
_READS = frozenset({Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__})  # which call no op
_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.nondeterministic_seeded}


class _Call(NamedTuple):
    """Tensors are kept in numbered slots."""

    op: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    reads: list[tuple[int, Any]]  # for a place among `args`, its slot, or a list of slots with None for other items
    writes: Any  # the result's slot, or a list of them
    frees: list[int]


class _Layout(NamedTuple):
    """Where a tensor that a call has made lies. For a view, `base` is the slot of the tensor that it shows."""

    base: int
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


class Recording(Generic[_T]):
    """It has the interface of `Graph`, but a capture does the work, and so does `launch` before it returns."""

    def __init__(self, work: Callable[[], _T], device: torch.device) -> None:
        with _Unread(), _Recorder() as recorder:
            self.result = work()
        self._given = [recorder.given.get(slot) for slot in range(len(recorder.tensors))]
        self._weights = {slot: _place_of(one) for slot, one in recorder.given.items() if isinstance(one, nn.Parameter)}
        self._results = [(one, recorder.slot_of(one)) for one in tree_leaves(self.result) if isinstance(one, Tensor)]
        wanted = [slot for _, slot in self._results]
        calls = _with_direct_views(recorder.calls, {} if recorder.changes_layouts else recorder.layouts, wanted)
        self._replay = _as_function(_with_frees(calls, wanted), set(recorder.given), wanted)

    @torch.inference_mode()
    def launch(self) -> None:
        for (result, _), value in zip(self._results, self._replay(self._given), strict=True):
            result.copy_(value)

    def join(self) -> None:
        """There is nothing to wait for."""

    def release(self) -> None:
        """Like a graph, it then knows only where the weights lie, and keeps none alive."""
        for slot in self._weights:
            self._given[slot] = None

    def resume(self, weights: Iterable[Tensor]) -> None:
        found = {_place_of(one): one for one in weights}
        for slot, place in self._weights.items():
            self._given[slot] = found[place]


def _with_direct_views(calls: list[_Call], layouts: dict[int, _Layout], results: list[int]) -> list[_Call]:
    """Most calls make views. Each is now taken straight from its base, and only once, which leaves most unread."""
    first: dict[_Layout, int] = {}
    same = {slot: first.setdefault(layout, slot) for slot, layout in layouts.items() if slot not in results}

    def renamed(slot: Any) -> Any:
        return [same.get(one, one) for one in slot] if type(slot) is list else same.get(slot, slot)

    def direct(call: _Call) -> _Call:
        if type(call.writes) is int and (layout := layouts.get(call.writes)) and layout.base != call.writes:
            return _Call(torch.as_strided, [None, *layout[1:]], {}, [(0, layout.base)], call.writes, [])
        return call._replace(reads=[(place, renamed(slot)) for place, slot in call.reads])

    return list(map(direct, calls))


def _with_frees(calls: list[_Call], results: list[int]) -> list[_Call]:
    """Each tensor is freed after its last use. A view that has no use is left out."""
    needed, kept = set(results), []
    for call in reversed(calls):
        if call.op is not torch.as_strided or call.writes in needed:
            used = {slot for slot in tree_leaves([call.writes, [slots for _, slots in call.reads]]) if slot is not None}
            kept.append(call._replace(frees=list(used - needed)))
            needed |= used
    return kept[::-1]


def _as_function(calls: list[_Call], given: set[int], results: list[int]) -> Callable[[list[Any]], list[Tensor]]:
    """One statement a call. A loop over them would miss the caches some ten times in each turn.

    The source has only names that are made here. The function takes the given tensors in a list, by their slots.
    """
    scope: dict[str, Any] = {}

    def constant(value: Any) -> str:
        scope[name := f"constant_{id(value)}"] = value
        return name

    def tensor(slot: Any, none: str = "None") -> str:
        if type(slot) is list:
            return f"[{', '.join(tensor(one, none) for one in slot)}]"
        return none if slot is None else f"given[{slot}]" if slot in given else f"made_{slot}"

    lines = ["def replay(given):"]
    for op, args, kwargs, reads, writes, frees in calls:
        slots = dict(reads)
        words = [tensor(slots[place]) if place in slots else constant(one) for place, one in enumerate(args)]
        words += [f"**{constant(kwargs)}"] if kwargs else []
        lines.append(f"{tensor(writes, 'unused')} = {constant(op)}({', '.join(words)})")
        lines += [f"del {tensor(slot)}" for slot in frees if slot not in given]
    exec("\n    ".join([*lines, f"return {tensor(results)}"]), scope)
    replay: Callable[[list[Any]], list[Tensor]] = scope.pop("replay")
    return replay


def _place_of(weight: Tensor) -> tuple[Any, ...]:
    return weight.data_ptr(), weight.dtype, weight.shape, weight.stride()


class _Unread(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _READS:
            raise UnreplayableError("a step reads a tensor's values in Python")
        return function(*args, **kwargs or {})


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.given: dict[int, Tensor] = {}  # by their slots, the tensors that no call has made
        self.tensors: list[weakref.ref[Tensor]] = []
        self.layouts: dict[int, _Layout] = {}  # by their slots
        self.changes_layouts = False  # whether a call does so in place
        self._slots: dict[int, int] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first op would import Dynamo, which takes seconds."""
        return False

    def slot_of(self, tensor: Tensor) -> int:
        slot = self._slots.get(id(tensor))
        if slot is None or self.tensors[slot]() is not tensor:
            slot = self._new_slot(tensor)
            self.given[slot] = tensor
        return slot

    def _new_slot(self, tensor: Tensor) -> int:
        slot = self._slots[id(tensor)] = len(self.tensors)
        self.tensors.append(weakref.ref(tensor))
        return slot

    def _made_slot(self, source: Tensor | None, tensor: Tensor) -> int:
        """The tensor may be a view of `source`."""
        shown = self.layouts.get(self.slot_of(source)) if source is not None and _reads_alike(source, tensor) else None
        slot = self._new_slot(tensor)
        if type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested:
            base = slot if shown is None else shown.base
            self.layouts[slot] = _Layout(base, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
        return slot

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.aten.lift_fresh.default:  # A constant, which later ops may overwrite.
            op = torch.ops.aten.lift_fresh_copy.default
        if not _is_repeatable(op, args):
            raise UnreplayableError(f"a step calls {op}, which is random or depends on a tensor's values")
        named = [name for name, one in kwargs.items() if isinstance(one, Tensor)]
        given = [*args, *(kwargs[name] for name in named)]
        slots = [_each(self.slot_of, one) for one in given]
        reads = [(place, slot) for place, slot in enumerate(slots) if slot is not None]
        constants = [one if slot is None else None for one, slot in zip(given, slots, strict=True)]
        options = {name: one for name, one in kwargs.items() if name not in named}
        result = op(*args, **kwargs)
        function = partial(_with_last_named, op, named) if named else op._op
        writes = _each(partial(self._made_slot, args[0] if op.is_view else None), result)
        self.calls.append(_Call(function, constants, options, reads, writes, []))
        self.changes_layouts |= torch.Tag.inplace_view in op.tags
        return result


def _reads_alike(first: Tensor, second: Tensor) -> bool:
    return (first.dtype, first.is_conj(), first.is_neg()) == (second.dtype, second.is_conj(), second.is_neg())


def _with_last_named(op: Any, names: list[str], *args: Any, **kwargs: Any) -> Any:
    return op(*args[: -len(names)], **dict(zip(names, args[-len(names) :], strict=True)), **kwargs)


def _each(number: Callable[[Tensor], int], value: Any) -> Any:
    if isinstance(value, Tensor):
        return number(value)
    if isinstance(value, list | tuple) and any(isinstance(one, Tensor) for one in value):
        return [None if one is None else number(one) for one in value]
    return None


def _is_repeatable(op: Any, args: Any) -> bool:
    if op is torch.ops.aten.index.Tensor:
        return all(one is None or one.dtype not in (torch.bool, torch.uint8) for one in args[1])
    return _UNREPEATABLE.isdisjoint(op.tags) or "attention" in op.name()  # The CPU's takes no dropout.
