"""Lets a model that was switched in one process run in another: in a spawned worker, or as an exported program."""

import re
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import nn

from ..errors import KernelError
from . import switch
from ._hooks import wrap
from .adapters import Adapter
from .compat import transformers_error
from .experts_name import Name
from .forwards import wrap_forward
from .plans import Forward, Slot

_NAMESPACE = re.compile(r"_(?P<kernel>\w+)_(?P<backend>cpu|cuda)_[0-9a-f]+")


def install() -> None:
    """Put in all hooks. Those on transformers wait until it has been imported."""
    _hook_torch()
    if sys.modules.get("transformers") and not transformers_error():
        import_module(".discovery", __package__).install()


@cache
def _hook_torch() -> None:
    # A worker has this package, so what multiprocessing pickles may keep the choice that a file drops.
    ForkingPickler.register(Slot, _send_slot)
    ForkingPickler.register(Name, lambda name: (_receive_name, (str(name), name.origin, name.replaced)))
    wrap(torch._ops._OpNamespace, "__getattr__", _find_op)


def _send_slot(slot: Slot) -> tuple[Any, ...]:
    module = slot.module()
    owner = None if slot.plan is None or module is None else slot.plan.owner or type(module)
    return _receive_slot, (module, slot.chosen, slot.named, owner)


def _receive_slot(module: nn.Module | None, chosen: frozenset[Adapter], named: bool | None, owner: type | None) -> Slot:
    """The module is still empty, so it is recognised at its first call."""
    install()
    slot = Slot(module, chosen, named)
    if owner:
        slot.run, slot.site = _first_call, wrap_forward(owner)
    return slot


def _first_call(module: Any, stock: Forward, /, *args: Any, **kwargs: Any) -> Any:
    site = module._kernel_slot.site
    switch.update(module)
    slot = module._kernel_slot
    return slot.run(module, stock, *args, **kwargs) if slot.site == site else stock(module, *args, **kwargs)


def _receive_name(*fields: Any) -> Name:
    install()
    return Name(*fields)


def _find_op(original: Callable[..., Any], namespace: Any, op: str) -> Any:
    """An exported program names its ops by their build, which nothing may have loaded yet."""
    try:
        return original(namespace, op)
    except AttributeError:
        if op.startswith("_") or not _load_build(namespace.name):
            raise
    return original(namespace, op)


def _load_build(namespace: str) -> bool:
    """Only a shipped kernel is loaded, and as any call would load it: the file chooses no code."""
    match = _NAMESPACE.fullmatch(namespace)
    if match is None or any(name in sys.modules for name in (namespace, f"_hub_kernels{namespace}")):
        return False
    from ..build.workspace import members
    from ..loader import get_kernel

    if match["kernel"] not in members():
        return False
    loaded = get_kernel(match["kernel"], device=match["backend"])._ops.ops.name
    if loaded != namespace:
        raise KernelError(
            f"expected the build {namespace}, whose ops the exported program calls, got {loaded}; "
            "install the same wheel of that kernel in both places, or export the model again here"
        )
    return True
