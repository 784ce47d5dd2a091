"""The adapter for RMS norms."""

import itertools
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import probes
from ..calls import KERNEL_FLOATS, ODD_ARGUMENTS, REFUSALS, in_order, native_for
from ..deferred import Deferred
from ..forwards import stock_forward
from ..plans import Forward, Plan, note_stock_call, plan_if_skippable

_PLAIN_WEIGHTS = (nn.Parameter, Tensor)
_WEIGHTLESS_WIDTH = 53  # a prime: such a layer takes any width, so its groups can't be counted


class Norm(NamedTuple):
    """What a layer computes, in the terms of `rms_norm`."""

    settings: probes.Settings
    arguments: tuple[str, ...]
    weight: str  # the name of the parameter, if there is one
    eps: float
    offset: float
    groups: int
    gating: dict[str, Any]  # empty without a gate
    needs_gate: bool
    dtypes: dict[tuple[torch.dtype, torch.dtype | None], torch.dtype]  # the result's, by those of x and the weight
    helpers: tuple[probes.Helper, ...] = ()

    def weight_and_dtype(self, module: nn.Module, x: Tensor) -> tuple[Any, torch.dtype | None]:
        """The weight, and the dtype of the result. That is None if stock code has to run."""
        if not self.settings.items() <= vars(module).items():
            probes.note_change(module)
            return None, None
        for home, name, helper in self.helpers:
            if home[name] is not helper:
                probes.note_change(module)
                return None, None
        if not self.weight:
            return None, self.dtypes.get((x.dtype, None))
        weight = getattr(module, self.weight)
        if type(weight) not in _PLAIN_WEIGHTS or weight.shape != x.shape[-1:]:
            return None, None
        return weight, self.dtypes.get((x.dtype, weight.dtype))


class Unnormed(Deferred):
    """Heads on their way to RoPE, which norms them too."""

    def __init__(self, package: Any, x: Tensor, weight: Tensor | None, norm: Norm) -> None:
        self.package, self.x, self.weight, self.norm = package, x, weight, norm

    def compute(self) -> Tensor:
        return _normalised(self.package, self.norm, self.x, self.weight, None)

    def transpose(self, *axes: int) -> Any:
        if sorted(axes) != [1, 2] or self.x.ndim != 4 or not self.is_pending():
            return self.value().transpose(*axes)
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), x=self.x.transpose(1, 2))
        return twin


class _Deferring(threading.local):
    norms: tuple[nn.Module, ...] = ()  # these return `Unnormed`


deferring = _Deferring()


def plain_norm_of(module: Any) -> Norm | None:
    """What a child computes, if it is a norm without a gate or groups whose work its parent may do."""
    plan = None if module is None else plan_if_skippable(module)
    norm = None if plan is None else plan.settings
    return norm if type(norm) is Norm and not norm.gating and norm.groups == 1 else None


def recognise(module: nn.Module) -> Plan | None:
    if (
        module._modules
        or not _small_numbers(module)
        or not probes.is_replaceable(module)
        or not (norm := _probe(module))
    ):
        return probes.left_stock(module, "RMS_?Norm")
    return Plan("rowwise", partial(_run, norm), settings=norm)


def _run(norm: Norm, module: Any, stock: Forward, /, *args: Any, **kwargs: Any) -> Any:
    given = in_order(norm.arguments, args, kwargs) if kwargs else args
    if (package := native_for(module, given[0] if given else None)) is None:
        return stock(module, *args, **kwargs)
    x, gate = given[0], given[1] if len(given) > 1 else None
    weight, dtype = norm.weight_and_dtype(module, x)
    is_whole = len(given) <= len(norm.arguments) and (not norm.needs_gate if gate is None else type(gate) is Tensor)
    if dtype is not None and is_whole and x.ndim and x.stride(-1) == 1:
        if dtype is x.dtype and module in deferring.norms:
            return Unnormed(package, x, weight, norm)
        try:
            if dtype is x.dtype:
                return _normalised(package, norm, x, weight, gate)
            return _normalised(package, norm, x.to(torch.promote_types(x.dtype, dtype)), weight, gate).to(dtype)
        except REFUSALS:
            pass
    if not module._kernel_slot.stale:
        note_stock_call(module, ODD_ARGUMENTS)
    return stock(module, *args, **kwargs)


def _normalised(package: Any, norm: Norm, x: Tensor, weight: Tensor | None, gate: Tensor | None) -> Tensor:
    """As in stock code, the result's axes lie in memory in the order of those of x."""
    if x.ndim > 2 and not x.is_contiguous():
        order = [*sorted(range(x.ndim - 1), key=x.stride, reverse=True), x.ndim - 1]
        if order != sorted(order):
            out = _normalised(package, norm, x.permute(order), weight, gate if gate is None else gate.permute(order))
            return out.permute([order.index(axis) for axis in range(x.ndim)])
    result: Tensor = package.rms_norm(
        x, weight, norm.eps, weight_offset=norm.offset, groups=norm.groups, gate=gate, **norm.gating
    )
    return result


def _small_numbers(module: nn.Module) -> list[float]:
    return [one for one in probes.numbers_in(probes.settings_of(module), float) if 0 <= one < 0.1]


@probes.once_for_each_kind
def _probe(module: nn.Module) -> Norm | None:
    parameters, settings = probes.parameters_of(module), probes.settings_of(module)
    tensors = {name: one for name, one in module._parameters.items() if one is not None}
    if len(parameters) not in (1, 2) or len(tensors) > 1 or any(one.ndim != 1 for one in tensors.values()):
        return None
    name, width = next(((name, len(one)) for name, one in tensors.items()), ("", _WEIGHTLESS_WIDTH))
    sizes = torch.logspace(-7, 3, 6).view(2, 3, 1)  # so that eps, or a limit, shows in some row
    x, gate = (sizes * probes.random(2, 3, width)).requires_grad_(), (4 * probes.random(2, 3, width)).requires_grad_()
    weight, inputs = probes.random(width).requires_grad_() if name else None, [x, gate][: len(parameters)]

    def stock(weight: Tensor | None, *inputs: Tensor) -> Any:
        return probes.call(probes.stand_in(module, {name: weight}), *inputs)

    def agrees(got: Any, form: tuple[Any, ...], *inputs: Tensor) -> bool:
        return probes.agrees(got, _formula(weight, *form, *inputs), [*inputs, *([] if weight is None else [weight])])

    got = stock(weight, *inputs)
    form = next((form for form in _forms(module, width, len(inputs) > 1) if agrees(got, form, *inputs)), None)
    if form is None:
        return None
    needs_gate = len(inputs) > 1 and not _succeeds(lambda: agrees(stock(weight, x), form, x))
    dtypes = {}
    for first, second in itertools.product(KERNEL_FLOATS, KERNEL_FLOATS if name else [None]):
        cast = None if weight is None else weight.to(second)
        dtypes[first, second] = stock(cast, *(one.to(first) for one in inputs)).dtype
    helpers = probes.helpers_of(stock_forward(type(module)), type(module))
    return Norm(settings, tuple(parameters), name, *form, needs_gate, dtypes, helpers)


def _succeeds(check: Any) -> bool:
    try:
        return bool(check())
    except (AttributeError, TypeError):
        return False


def _forms(module: nn.Module, width: int, is_gated: bool) -> Iterator[tuple[float, float, int, dict[str, Any]]]:
    divisors = [one for one in probes.numbers_in(probes.settings_of(module), int) if one > 0 and width % one == 0]
    groups = dict.fromkeys([1, *divisors, *(width // one for one in divisors)])
    gatings = [{"gate_activation": a, "gate_first": b} for a in ("silu", "sigmoid") for b in (False, True)]
    return itertools.product(_small_numbers(module), (0.0, 1.0), groups, gatings if is_gated else [{}])


def _formula(
    weight: Tensor | None,
    eps: float,
    offset: float,
    groups: int,
    gating: dict[str, Any],
    x: Tensor,
    gate: Tensor | None = None,
) -> Tensor:
    opening = 1 if gate is None else F.silu(gate) if gating["gate_activation"] == "silu" else gate.sigmoid()
    before, after = (opening, 1) if gating.get("gate_first") else (1, opening)
    parts = (x * before).unflatten(-1, (groups, -1))
    out = F.rms_norm(parts, parts.shape[-1:], eps=eps).flatten(-2) * after
    return out if weight is None else out * (offset + weight)
