"""Makes torch's ops on lists of tensors remove the copy-on-write mark of those that they write to.

On CUDA, the `_foreach` ops and the fused optimizers write through pointers that they took for reading, so the mark that
kept.py relies on would outlast the write. They get a step at the one dispatch key that every call passes, in any mode.
"""

import functools
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

_KEY = "BackendSelect"
_FAMILIES = "aten::_foreach_", "aten::_fused_", "aten::_amp_foreach_"


@functools.cache  # which keeps the library, and so its steps, for the whole process
def watch_list_writes() -> torch.library.Library:
    """An op that another build of this kernel watches is left as it is."""
    library = torch.library.Library("aten", "IMPL")
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.partition(".")
        is_write = packet.startswith(_FAMILIES) and packet.endswith("_")
        if is_write and not torch._C._dispatch_has_kernel_for_dispatch_key(name, _KEY):
            op = getattr(getattr(torch.ops.aten, packet.removeprefix("aten::")), overload or "default")
            library.impl(op, functools.partial(_unmark_and_run, op), _KEY, with_keyset=True)
    return library


def _unmark_and_run(op: Any, keys: Any, targets: list[Tensor], /, *args: Any, **kwargs: Any) -> Any:
    """Only the first list holds weights. The others that are written hold gradients and an optimizer's state."""
    for tensor in targets:
        with suppress(RuntimeError):  # It has no storage of its own, as a sparse tensor or a wrapper.
            if torch._C._is_cow_tensor(tensor):  # type: ignore[attr-defined]
                tensor.untyped_storage().data_ptr()
    return op.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), targets, *args, **kwargs)
