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


class Recording(Generic[_T]):
    """It has the interface of `Graph`, but a capture does the work, and so does `launch` before it returns."""

    def __init__(self, work: Callable[[], _T], device: torch.device) -> None:
        with _Unread(), _Recorder() as recorder:
            self.result = work()
        self._calls, self._given = recorder.calls, [recorder.given.get(slot) for slot in range(len(recorder.tensors))]
        self._weights = {slot: _place_of(one) for slot, one in recorder.given.items() if isinstance(one, nn.Parameter)}
        self._results = [(one, recorder.slot_of(one)) for one in tree_leaves(self.result) if isinstance(one, Tensor)]
        kept = {slot for _, slot in self._results}
        for call in reversed(self._calls):
            used = {slot for slot in tree_leaves([call.writes, [slots for _, slots in call.reads]]) if slot is not None}
            call.frees.extend(used - kept)
            kept |= used

    def launch(self) -> None:
        values: list[Any] = self._given.copy()
        for op, args, kwargs, reads, writes, frees in self._calls:
            args = args.copy()
            for place, slot in reads:
                args[place] = values[slot] if type(slot) is int else [None if i is None else values[i] for i in slot]
            result = op(*args, **kwargs)
            if type(writes) is int:
                values[writes] = result
            elif writes:
                for slot, one in zip(writes, result, strict=True):
                    if slot is not None:
                        values[slot] = one
            for slot in frees:
                values[slot] = None
        for result, slot in self._results:
            result.copy_(values[slot])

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
        self.calls.append(_Call(function, constants, options, reads, _each(self._new_slot, result), []))
        return result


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
