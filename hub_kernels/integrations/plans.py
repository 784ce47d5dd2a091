"""What an adapter says about a layer, and where the layer keeps it."""

import copy
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from torch import nn

from ..plain import is_hooked
from .adapters import Adapter
from .experts_name import is_named_otherwise

Forward = Callable[..., Any]


@dataclass(frozen=True)
class Plan:
    """How a layer runs on a kernel, or why it doesn't. Copies of the layer share it, so it never holds the layer.

    Attributes:
        kernel: the name of the kernel.
        run: is called as `run(module, stock_forward, *args, **kwargs)` in place of `forward`. To run stock code, it
            calls `stock_forward(module, *args, **kwargs)`.
        reason: without `run`, why the layer keeps its stock code.
        owner: the class whose `forward` is replaced, by default the layer's. With a base class, a subclass's own
            `forward` still runs, and reaches `run` through `super()`.
        covers: the names of the children whose work `run` does itself, which `report` leaves out.
        settings: what a parent's adapter needs to know, to do this layer's work itself.
        on_disable: is called once when `disable` has taken layers off this plan.
        for_training: few calls outside training need the kernel, so it isn't built ahead for a model in eval mode.
        needs_build: false if `run` uses only torch's own ops, so that the kernel is never built for it.
        obstacle: in place of `run`, for a layer that keeps its `forward`, and reaches the kernel through a function
            that asks `has_plan`. `report` calls it with the layer, and gets why the layer doesn't do so now, or "".
            Such a plan has a row of its own there, beside that of the layer's `forward`.
        method: what that row names after the layer's class, if the plan serves another method than `forward`.
        also_needs: the other kernels that `run` calls, so that all are built side by side.
        restarts: whether `run` keeps packed sequences apart in a recurrent layer, by `boundaries_for`.
    """

    kernel: str
    run: Forward | None = None
    reason: str = ""
    owner: type | None = None
    covers: tuple[str, ...] = ()
    settings: Any = None
    on_disable: Callable[[], None] | None = None
    for_training: bool = False
    needs_build: bool = True
    obstacle: Callable[[Any], str] | None = None
    method: str = ""
    also_needs: tuple[str, ...] = ()
    restarts: bool = False

    def runs(self, module: nn.Module) -> bool:
        return self.run is not None if self.obstacle is None else not self.obstacle(module)


class Slot:
    """One module's part of the switch. It follows the module through `copy.deepcopy`, and is never saved."""

    def __init__(self, module: nn.Module | None, chosen: frozenset[Adapter], named: bool | None = None) -> None:
        kept: dict[Any, Any] = {}
        self.kept = kept  # what its plans keep between calls, until it gets others or the module is gone
        self.module: Callable[[], nn.Module | None] = lambda: None
        if module is not None:
            self.module = weakref.ref(module, lambda _: kept.clear())
        self.chosen = chosen
        self.named = named  # whether the experts implementation that was asked for, if any, is ours
        self.parent: Slot | None = None
        self.stale = True  # the module, or one inside it, has to be recognised again
        self.plans: tuple[Plan, ...] = ()
        self.plan: Plan | None = None  # the first that runs
        self.site = ""  # names the wrapped `forward` that calls `run`
        self.run: Any = None
        self.whole: Forward | None = None  # the class's `forward`, if no subclass or other plan adds to `plan`
        self.stock_calls: dict[str, str] = {}  # for each reason, the `kernel` of `note_stock_call`
        _slots[id(self)] = self

    def uses(self, adapter: Adapter) -> bool:
        return self.named if adapter.follows_name and self.named is not None else adapter in self.chosen

    def mark_stale(self) -> None:
        self.stale = True
        if self.parent is not None and not self.parent.stale:
            self.parent.mark_stale()

    def kernels_of_model(self) -> list[str]:
        """Those of the whole model that this module is part of."""
        if self.parent is not None and self.parent.module() is not None:
            return self.parent.kernels_of_model()
        if (model := self.module()) is None:
            return []
        slots = {one: slot for one in model.modules() if (slot := slot_of(one)) and not is_named_otherwise(one)}
        plans = (plan for one, slot in slots.items() for plan in slot.plans if plan.needs_build and plan.runs(one))
        wanted = (plan for plan in plans if plan.kernel and (model.training or not plan.for_training))
        return sorted({kernel for plan in wanted for kernel in (plan.kernel, *plan.also_needs)})

    def note(self, reason: str, kernel: str) -> bool:
        self.stock_calls[reason] = kernel
        return True

    # Dynamo calls such a method for real, and the graph holds nothing of it.
    note._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = type(self)(memo.get(id(self.module())), self.chosen, self.named)
        twin.parent, twin.stale = copy.deepcopy(self.parent, memo), self.stale
        twin.plans, twin.plan, twin.site, twin.run = self.plans, self.plan, self.site, self.run
        twin.whole = self.whole
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled model must load where this package is absent, so the slot comes back as None.
        return type(None), ()


_slots: weakref.WeakValueDictionary[int, Slot] = weakref.WeakValueDictionary()
# With a default, reading it never reaches `__getattr__`, which is slow, and which wrappers pass on to their model.
nn.Module._kernel_slot = None  # type: ignore[attr-defined]


def slot_of(module: Any) -> Slot | None:
    slot: Slot | None = module._kernel_slot
    return slot


def all_slots() -> list[Slot]:
    return [slot for reference in _slots.valuerefs() if (slot := reference()) is not None]


def plan_of(module: Any) -> Plan | None:
    """The plan that a layer runs on now, or None for stock code. Children have theirs before their parent is asked."""
    slot = module._kernel_slot
    return None if slot is None else slot.plan


def has_plan(module: Any, plan: Plan) -> bool:
    slot = module._kernel_slot
    return slot is not None and any(one is plan for one in slot.plans)


def plan_if_skippable(module: Any) -> Plan | None:
    """The plan of a child whose work a parent may do without calling it. Ask at each call, since hooks come and go."""
    slot = module._kernel_slot
    return None if slot is None or slot.whole is not type(module).forward or is_hooked(module) else slot.plan


def note_stock_call(module: Any, reason: str, kernel: str = "") -> None:
    """For a `run` that hands a call to stock code. `report` shows each reason once, so keep sizes out of it.

    Only a plan with an `obstacle` names its `kernel`.
    """
    slot = module._kernel_slot
    if slot is not None:
        slot.note(reason, kernel)
