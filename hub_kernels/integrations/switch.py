"""The one switch. Each module of a known model has a slot, with the adapters chosen for it and the plans they gave."""

import threading
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from ..locks import thread_lock
from . import experts_name
from .adapters import ADAPTERS, Adapter
from .forwards import rebind, stock_forward, wrap_forward
from .plans import Forward, Plan, Slot, all_slots, slot_of

_T = TypeVar("_T")
_NONE: frozenset[Adapter] = frozenset()

_everywhere = _NONE  # what a model starts with


class _Planner(threading.Thread):
    """Adapters run probes. A new thread is free of the caller's autocast, meta device, tracing and transforms."""


def is_on_everywhere(kernel: str) -> bool:
    return _has(_everywhere, kernel)


def turn_on(model: nn.Module | None, adapters: frozenset[Adapter]) -> None:
    global _everywhere
    if model is None:
        _everywhere |= adapters
    modules = _choose(model, lambda chosen: chosen | adapters, of_experts=_has(adapters, "moe"))
    if _has(adapters, "moe"):
        experts_name.switch_on(modules, only_defaults=model is None)


def turn_off(model: nn.Module | None) -> None:
    global _everywhere
    if model is None:
        _everywhere = _NONE
    slots = all_slots() if model is None else filter(None, map(slot_of, model.modules()))
    farewells = {slot.plan.on_disable for slot in slots if slot.plan and slot.plan.on_disable}
    experts_name.switch_off(_choose(model, lambda chosen: _NONE, of_experts=True), everywhere=model is None)
    for farewell in farewells:
        farewell()


def update(model: nn.Module, *, everything: bool = False) -> None:
    """Recognise the layers that are new or have changed. A new layer follows its parent, and a new model `enable()`."""
    if everything:
        for slot in filter(None, map(slot_of, model.modules())):
            slot.mark_stale()
    apart(partial(_update, model, _NONE if _is_planning() else _everywhere))


def recognise(module: nn.Module, adapters: Iterable[Adapter]) -> tuple[Plan, ...]:
    plans = []
    for adapter in adapters:
        try:
            plans.append(_recogniser(adapter)(module))
        except Exception as error:
            plans.append(Plan(adapter.kernel, reason=f"it could not be examined: {type(error).__name__}: {error}"))
    return tuple(filter(None, plans))


def apart(work: Callable[[], _T]) -> _T:
    """Do some planning, which leaves the random numbers alone. A model that a probe builds gets stock code."""
    if _is_planning():
        return work()
    results: list[_T] = []
    errors: list[BaseException] = []

    def plan() -> None:
        try:
            with thread_lock(__name__), torch.random.fork_rng(devices=[]):
                results.append(work())
        except BaseException as error:
            errors.append(error)

    planner = _Planner(target=plan)
    planner.start()
    planner.join()
    if errors:
        raise errors[0]
    return results[0]


def _is_planning() -> bool:
    return isinstance(threading.current_thread(), _Planner)


def _has(adapters: frozenset[Adapter], kernel: str) -> bool:
    return any(adapter.kernel == kernel for adapter in adapters)


_recogniser = cache(Adapter.load)


def _choose(
    model: nn.Module | None, change: Callable[[frozenset[Adapter]], frozenset[Adapter]], *, of_experts: bool
) -> list[nn.Module]:
    """Change the choice of a model's modules, or of all that are known. Returns those modules."""

    def choose() -> list[nn.Module]:
        slots = all_slots() if model is None else _adopt(model, _everywhere)
        for slot in slots:
            slot.chosen = change(slot.chosen)
            if of_experts and model is not None:
                slot.named = None
            slot.mark_stale()
        modules = [module for slot in slots if (module := slot.module()) is not None]
        for module in modules:
            _plan_tree(module, set())
        for slot in slots:
            if slot.module() is None:  # only a shallow copy of its module is left
                slot.plans, slot.plan, slot.site = (), None, ""
        return modules

    return apart(choose)


def _update(model: nn.Module, start: frozenset[Adapter]) -> None:
    new = [module for module in model.modules() if slot_of(module) is None]
    _adopt(model, start)
    _plan_tree(model, set())
    experts_name.release_quantised(model.modules())
    wanted = [module for module in new if (slot := slot_of(module)) and _has(slot.chosen, "moe")]
    experts_name.switch_on(wanted, only_defaults=True)


def _adopt(model: nn.Module, start: frozenset[Adapter]) -> list[Slot]:
    """Give a slot of its own to each module that lacks one. Returns all slots, parents first."""
    _watch_new_layers()
    seen: dict[nn.Module, Slot] = {}

    def visit(module: nn.Module, parent: Slot | None, inherited: frozenset[Adapter]) -> None:
        slot = slot_of(module)
        if slot is None:
            named = experts_name.is_ours_asked_for(module)
            slot = Slot(module, inherited, parent.named if parent and named is None else named)
        elif slot.module() is not module:
            slot = Slot(module, slot.chosen, slot.named)
        vars(module)["_kernel_slot"] = slot
        seen[module], slot.parent = slot, parent or slot.parent
        if slot.stale:
            slot.mark_stale()
        for child in module.children():
            if child not in seen:
                visit(child, slot, _inheritable(slot.chosen))

    visit(model, None, start)
    return list(seen.values())


@cache
def _inheritable(chosen: frozenset[Adapter]) -> frozenset[Adapter]:
    return frozenset(adapter for adapter in chosen if not adapter.on_request)


def _plan_tree(module: nn.Module, seen: set[nn.Module]) -> None:
    slot = slot_of(module)
    if slot is None or not slot.stale or module in seen:
        return
    seen.add(module)
    for child in module.children():
        _plan_tree(child, seen)
    _follow(module, slot, recognise(module, filter(slot.uses, ADAPTERS)))
    slot.stale = any(slot_of(child) is None for child in module.children())


def _follow(module: nn.Module, slot: Slot, plans: tuple[Plan, ...]) -> None:
    sites = [(wrap_forward(plan.owner or type(module)), plan) for plan in plans if plan.run]
    slot.plans, slot.stock_calls = plans, {}
    slot.kept.clear()
    if not sites:
        slot.site, slot.plan = "", None
        return
    rebind(module)
    site, first = sites[0]
    slot.run = _chained([plan.run for one, plan in sites if one == site and plan.run])
    is_whole = len(sites) == 1 and stock_forward(first.owner or type(module)) is stock_forward(type(module))
    slot.site, slot.plan, slot.whole = site, first, type(module).forward if is_whole else None


def _chained(runs: list[Forward]) -> Forward:
    if len(runs) == 1:
        return runs[0]
    outer, inner = runs[0], _chained(runs[1:])

    def run(module: nn.Module, stock: Forward, /, *args: Any, **kwargs: Any) -> Any:
        return outer(module, lambda layer, /, *given, **named: inner(layer, stock, *given, **named), *args, **kwargs)

    return run


@cache
def _watch_new_layers() -> None:
    register_module_module_registration_hook(_on_new_layer)


def _on_new_layer(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    # PEFT adds a parametrization to the experts, and takes it away again, in every call.
    if name != "parametrizations" and (slot := slot_of(parent)) and parent._modules.get(name) is not child:
        slot.mark_stale()
