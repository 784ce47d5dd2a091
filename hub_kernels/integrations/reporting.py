"""Says what runs each kind of layer of a model."""

from collections import Counter
from typing import NamedTuple

from torch import nn

from . import experts_name, switch
from .adapters import ADAPTERS, Adapter
from .compat import transformers_error
from .forwards import is_bypassed, is_unwrapped
from .plans import Plan, slot_of

NO_KERNEL = "no kernel for this kind of layer"


class Row(NamedTuple):
    layer: str  # the name of a class
    count: int  # type: ignore[assignment]
    kernel: str | None  # None for stock code
    reason: str  # why stock code runs the layer, or has run some of its calls; otherwise empty


class Report(list[Row]):
    """The layers on our kernels come first. Printed, it is a table."""

    def __repr__(self) -> str:
        lines = [("Layer", "Count", "Runs on", "Why stock code")]
        lines += [(row.layer, str(row.count), row.kernel or "stock", row.reason) for row in self]
        layer, count, kernel = (max(len(line[column]) for line in lines) for column in range(3))
        return "\n".join(f"{a:<{layer}}  {b:>{count}}  {c:<{kernel}}  {d}".rstrip() for a, b, c, d in lines)


def report_on(model: nn.Module, *, with_unchosen: bool = True) -> Report:
    """`with_unchosen` also asks the adapters that are off, to say which `enable` would switch a layer."""
    for module in model.modules():
        if hasattr(type(module), "_update_kernel_slots"):  # as its next call would
            module._update_kernel_slots()  # type: ignore[operator]
    usable = [one for one in ADAPTERS if with_unchosen and (one.on_request or transformers_error() is None)]
    counts = switch.apart(lambda: _count(model, usable))
    rows = [Row(layer, count, kernel, reason) for (layer, kernel, reason), count in counts.items()]
    return Report(sorted(rows, key=lambda row: (row.kernel is None, row.reason == NO_KERNEL, "." in row.layer)))


def _count(model: nn.Module, adapters: list[Adapter]) -> Counter[tuple[str, str | None, str]]:
    counts: Counter[tuple[str, str | None, str]] = Counter()
    covered: set[nn.Module] = set()
    for module in model.modules():
        slot = slot_of(module)
        indirect = [(plan, plan.obstacle(module)) for plan in slot.plans if plan.obstacle] if slot else []
        for plan, why in indirect:
            name = ".".join(filter(None, (type(module).__name__, plan.method)))
            counts[name, None if why else plan.kernel, why or _some_calls(module, plan.kernel)] += 1
            covered.update(child for name, child in module.named_children() if name in plan.covers and not why)
        kernel, reason = _status(module, adapters)
        if kernel is not None and slot and slot.plan:
            covered.update(child for name, child in module.named_children() if name in slot.plan.covers)
        if module in covered:
            covered.update(module.children())
        elif reason != NO_KERNEL or (_is_leaf(module) and not indirect):
            counts[type(module).__name__, kernel, reason] += 1
    return counts


def _is_leaf(module: nn.Module) -> bool:
    has_weights = next(module.parameters(recurse=False), None) is not None
    return type(module).forward is not nn.Module.forward and (has_weights or not module._modules)


def _status(module: nn.Module, adapters: list[Adapter]) -> tuple[str | None, str]:
    slot = slot_of(module)
    plans = [plan for plan in slot.plans if plan.kernel and not plan.obstacle] if slot else []
    running = next((plan for plan in plans if plan.run), None)
    kernel = running.kernel if running else None
    if experts_name.is_experts(module) and not experts_name.is_quantised(module):
        name = experts_name.name_of(module)
        if name == experts_name.OURS:
            kernel = "moe"
        elif running:
            return None, f"the config has experts_implementation={name!r}: call enable(model)"
    if kernel is not None and (is_bypassed(module) or (running and is_unwrapped(running.owner or type(module)))):
        return None, "its forward has been replaced"
    if kernel is not None:
        return kernel, _some_calls(module)
    if plans:
        return None, plans[0].reason
    for adapter in adapters:
        is_off = adapter.kernel and not (slot and slot.uses(adapter))
        if is_off and (found := switch.recognise(module, [adapter])) and found[0].kernel:
            return None, _why_stock(found[0], module) or _how_to_enable(adapter)
    return None, NO_KERNEL


def _some_calls(module: nn.Module, kernel: str = "") -> str:
    slot = slot_of(module)
    reasons = [reason for reason, noted in slot.stock_calls.items() if noted == kernel] if slot else []
    return f"some calls: {'; '.join(reasons)}" if reasons else ""


def _why_stock(plan: Plan, module: nn.Module) -> str:
    return plan.obstacle(module) if plan.obstacle else "" if plan.run else plan.reason


def _how_to_enable(adapter: Adapter) -> str:
    return f"not enabled: call enable(model{f', kernels=[{adapter.kernel!r}]' if adapter.on_request else ''})"
