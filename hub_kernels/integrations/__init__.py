"""Makes stock transformers models use our kernels. docs/architecture.md says how to write an adapter."""

import sys
import warnings
from collections.abc import Iterable
from importlib import import_module

from torch import nn

from . import elsewhere, serving, switch
from .adapters import ADAPTERS, Adapter
from .compat import transformers_error
from .reporting import NO_KERNEL, Report, report_on

__all__ = ["disable", "enable", "report", "transformers_error"]


def enable(model: nn.Module | None = None, *, kernels: str | Iterable[str] | None = None) -> None:
    """Make transformers models use our kernels. No kernel is loaded or built before a model's first forward pass.

    Args:
        model: the one model to switch, whatever it used before. By default every model is switched, present and future,
            except where an implementation was asked for by name, as with `experts_implementation="eager"`.
        kernels: the names of the kernels to use; by default all. A model's `nn.LayerNorm`s are switched only if
            "rowwise" is named.

    Without arguments, it also makes transformers get its own Hub kernels from our loader, if they are locked, cached
    or among the sources, or have a stand-in.
    """
    _check_model(model)
    adapters = _usable(_adapters(kernels, model))
    for adapter in adapters:
        adapter.load()
    elsewhere.install()
    if sys.modules.get("transformers") and not transformers_error():
        import_module("hub_kernels.models.mamba3")  # which registers it with the Auto classes
    switch.turn_on(model, frozenset(adapters))
    if model is None and kernels is None:
        serving.turn_on()
    if model is not None:
        _warn_if_all_stock(model)


def disable(model: nn.Module | None = None) -> None:
    """Undo `enable`: for all models, or for this one while the others keep our kernels."""
    _check_model(model)
    switch.turn_off(model)
    if model is None:
        serving.turn_off()


def report(model: nn.Module) -> Report:
    """What runs each kind of layer: rows with `layer`, `count`, `kernel` and `reason`. Printed, it is a table."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"expected a model (a torch.nn.Module), got {type(model).__name__}; pass a pipeline's model as pipe.model"
        )
    return report_on(model)


def _warn_if_all_stock(model: nn.Module) -> None:
    rows = report_on(model, with_unchosen=False)
    if not any(row.kernel for row in rows):
        reasons = "".join(f" {row.layer}: {row.reason}." for row in rows if row.reason != NO_KERNEL)
        warnings.warn(
            f"enable switched no layer of this {type(model).__name__}, so it runs as before.{reasons} "
            "hub_kernels.report(model) lists its layers.",
            stacklevel=3,
        )


def _check_model(model: object) -> None:
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(
            f"expected a model (a torch.nn.Module) or None, got {type(model).__name__}; "
            "pass a pipeline's model as pipe.model, and names of kernels as kernels=[...]"
        )


def _adapters(kernels: str | Iterable[str] | None, model: nn.Module | None) -> list[Adapter]:
    if kernels is None:
        return [adapter for adapter in ADAPTERS if not adapter.on_request]
    known = list(dict.fromkeys(adapter.kernel for adapter in ADAPTERS if adapter.kernel))
    if not isinstance(kernels, Iterable):
        raise TypeError(f"expected kernels as a list of names, such as {known}, got {kernels!r}")
    adapters = []
    for name in [kernels] if isinstance(kernels, str) else kernels:
        if name not in known:
            raise ValueError(f"expected kernels among {known}, got {name!r}, which is unknown; leave it out")
        adapters += [one for one in ADAPTERS if one.kernel == name and (model is not None or not one.on_request)]
    mends = [adapter for adapter in ADAPTERS if not adapter.kernel]
    return adapters + mends if any(not adapter.on_request for adapter in adapters) else adapters


def _usable(adapters: list[Adapter]) -> list[Adapter]:
    """Without transformers, a kernel can be named only if it has an adapter for torch's own layers."""
    for_torch = [adapter for adapter in adapters if adapter.on_request]
    if len(for_torch) == len(adapters) or (error := transformers_error()) is None:
        return adapters
    if {adapter.kernel for adapter in adapters if adapter.kernel} != {adapter.kernel for adapter in for_torch}:
        raise error
    return for_torch
