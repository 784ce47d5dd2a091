"""Keeps a copy of a weight for as long as nothing has written to the weight.

A version counter misses writes through `.data`, and those of fused optimizers. So the weight's storage is also marked
as copy-on-write, with itself as the only owner. Torch removes that mark, and moves no memory, before it hands out a
pointer for writing. The record is an attribute of the storage, so it dies with it, and all views and builds share it.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ._runtime import is_transformed
from .list_writes import watch_list_writes

PLAIN_TENSORS = frozenset({Tensor, torch.nn.Parameter})
_FREE_SHARE = 0.25  # of a GPU's memory, which a kept copy must leave
_MOST_COVERS = 2  # how many times over the known views may cover their storage
_is_marked: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]
_busy = threading.Lock()  # never waited for, since a forked child may find it taken


@dataclass
class _View:
    size: int  # in bytes
    stamp: tuple[int, int]  # the storage's epoch and the weight's version, when it was last seen
    copies: dict[int, Tensor] = field(default_factory=dict)  # the latest, under the only stream that may read it


@dataclass
class _Record:
    views: dict[Hashable, _View] = field(default_factory=dict)
    epoch: int = 0  # how often the storage has been marked
    has_changed: bool = False
    is_barred: bool = False

    def drop_copies(self) -> None:
        for view in list(self.views.values()):
            view.copies.clear()


def kept_copy(weight: Tensor, form: Hashable, make: Callable[[Tensor, Any], Tensor], shield: bool) -> Tensor | None:
    """`make(weight, form)` without gradients, from an earlier call if possible. None if it is not to be kept.

    A kernel takes writable pointers, so a weight that it is given always looks changed. With `shield`, a weight that
    has changed gets a copy too, for this call alone.
    """
    if _is_recorded() or type(weight) not in PLAIN_TENSORS or not (weight.is_cuda or weight.is_cpu):
        return None
    if not torch._C._has_storage(weight) or not 0 < weight.nbytes <= weight.untyped_storage().nbytes():
        return None
    record = vars(weight.untyped_storage()).setdefault("_hub_kernels_copies_1", _Record())
    if weight.is_cuda and (torch.cuda.is_current_stream_capturing() or (weight.requires_grad and _has_captured())):
        record.is_barred = True  # A replay may write to it, and the host would see nothing.
    if record.is_barred:
        record.drop_copies()
        return None
    if not _is_watched(record, weight):
        return None
    view = _unchanged_view(record, weight, form)
    if view is None:
        return make(weight.detach(), form) if shield and _has_room(weight) else None
    stream = torch._C._cuda_getCurrentRawStream(weight.get_device()) if weight.is_cuda else 0
    if (copy := view.copies.get(stream)) is not None:
        return copy
    view.copies.clear()
    if (weight.is_cuda and record.has_changed and _has_captured()) or not _has_room(weight):
        return None
    with torch.inference_mode(False):  # A later call may save it for a backward pass.
        copy = make(weight.detach(), form)
    view.copies[stream] = copy
    return copy


def _is_watched(record: _Record, weight: Tensor) -> bool:
    """Starts a new epoch if the storage has lost its mark."""
    if record.epoch > 0 and _is_marked(weight):
        return True
    record.drop_copies()
    record.has_changed = record.epoch > 0
    record.epoch += 1
    return _mark(record, weight)


def _unchanged_view(record: _Record, weight: Tensor, form: Hashable) -> _View | None:
    """The weight's entry, unless it has changed since the last call."""
    key = weight.storage_offset(), weight.shape, weight.stride(), weight.dtype, form
    stamp = record.epoch, 0 if weight.is_inference() else weight._version
    view = record.views.get(key)
    if view is None:
        covered = weight.nbytes + sum(other.size for other in list(record.views.values()))
        if covered > _MOST_COVERS * weight.untyped_storage().nbytes():
            record.views.clear()
        view = record.views[key] = _View(weight.nbytes, stamp)
    elif view.stamp != stamp:
        record.views[key] = _View(weight.nbytes, stamp)
        record.has_changed = True
        return None
    return view


def _mark(record: _Record, weight: Tensor) -> bool:
    storage = weight.untyped_storage()
    # Memory that numpy or a file shares is not resizable. Torch itself refuses to mark pinned or shared memory.
    record.is_barred = not storage.resizable() or _may_be_gathered(weight) or not _marks_work(weight.device)
    if record.is_barred or not _busy.acquire(blocking=False):
        return False
    try:
        vars(storage)["resize_"] = functools.partial(_resize, weakref.ref(storage), record)
        if weight.is_cuda:  # The allocator ignores this call once the mark is there.
            weight.detach().record_stream(torch.cuda.current_stream(weight.device))
        record.is_barred = not _set_mark(weight)
    finally:
        _busy.release()
    return not record.is_barred


def _set_mark(tensor: Tensor) -> bool:
    """No mode may see the clone. If one kept it, the next write would move the weight."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        try:
            torch._lazy_clone(tensor.detach())
        except RuntimeError:
            return False
    return _is_marked(tensor)


@functools.cache
def _marks_work(device: torch.device) -> bool:
    """The mark is private to torch, so it is tried first: a write must remove it, and leave the memory in place."""
    if device.type == "cuda":
        watch_list_writes()
    probe = torch.zeros(1, device=device)
    address = probe.data_ptr()
    for write in (Tensor.data_ptr, Tensor.neg_, lambda tensor: torch._foreach_neg_([tensor])):
        if not _set_mark(probe):
            return False
        write(probe)
        if _is_marked(probe):
            return False
    return probe.data_ptr() == address


def _resize(reference: "weakref.ref[UntypedStorage]", record: _Record, size: int) -> Any:
    """Offloading resizes a storage to nothing. That frees the copies too, and in torch 2.13 it breaks a marked one."""
    record.drop_copies()
    if (storage := reference()) is not None:
        storage.data_ptr()  # removes the mark
        UntypedStorage.resize_(storage, size)
    return storage


def _is_recorded() -> bool:
    """A trace would hold the copy as a constant, and selective checkpointing expects the same ops in each run."""
    if torch.compiler.is_compiling() or is_transformed() or torch._C._is_tracing():
        return True
    return torch._C._len_torch_dispatch_stack() > 0 and any(
        mode.is_infra_mode() or type(mode).__module__ == "torch.utils.checkpoint"
        for mode in _get_current_dispatch_mode_stack()
    )


def _may_be_gathered(weight: Tensor) -> bool:
    """FSDP marks its flat parameter. FSDP2 marks nothing, so all weights count while it manages any module."""
    managed = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", None)
    return bool(managed) or hasattr(weight._base, "_is_flat_param")


def _has_captured() -> bool:
    """If so, the write that changed a weight may have been captured, as an optimizer's step is, and recur unseen."""
    return torch.cuda.graph.default_capture_stream is not None


def _has_room(weight: Tensor) -> bool:
    if not weight.is_cuda:
        return True
    free, total = torch.cuda.mem_get_info(weight.device)
    wanted = _FREE_SHARE * total + 2 * weight.numel()  # the kernels' dtypes have two bytes
    if free < wanted:
        free += torch.cuda.memory_reserved(weight.device) - torch.cuda.memory_allocated(weight.device)
    return free >= wanted
