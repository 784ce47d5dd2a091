"""The adapter for gated MLPs, shared experts among them. It calls their projections, so PEFT and hooks still work."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...ops.moe import ClampedGate
from .. import probes
from ..calls import UNSKIPPABLE, in_order, native_for
from ..formulas import ACTIVATIONS, gated_product
from ..plans import Forward, Plan, note_stock_call

_MOST_CHILDREN = 5
_HUGE = 10_000


class _Mlp(NamedTuple):
    settings: probes.Settings
    arguments: tuple[str, ...]
    first: tuple[str, ...]  # the projections of the input, in the order of their calls
    is_swapped: bool  # up comes before the gate
    activation: str | ClampedGate
    down: str
    skipped: tuple[probes.Activation, ...]  # one, if the activation is a child


def recognise(module: nn.Module) -> Plan | None:
    if not 2 <= len(module._modules) <= _MOST_CHILDREN or len(projections := _projections(module)) < 2:
        return None
    if probes.is_replaceable(module) and (mlp := _probe(module)):
        return Plan("rowwise", partial(_run, mlp), covers=tuple(one.name for one in mlp.skipped))
    return probes.left_stock(module, "MLP$") if len(projections) > 2 or "gate" in "".join(projections) else None


def _run(mlp: _Mlp, module: Any, stock: Forward, /, *args: Any, **kwargs: Any) -> Any:
    given, children = in_order(mlp.arguments, args, kwargs) if kwargs else args, module._modules
    if (package := native_for(module, given[0] if len(given) == 1 else None)) is None:
        return stock(module, *args, **kwargs)
    if not mlp.settings.items() <= vars(module).items() or module._kernel_slot.stale:
        probes.note_change(module)
        return stock(module, *args, **kwargs)
    if mlp.skipped and not mlp.skipped[0].is_skippable(module):
        note_stock_call(module, UNSKIPPABLE)
        return stock(module, *args, **kwargs)
    gate = children[mlp.first[0]](given[0])
    up = children[mlp.first[1]](given[0]) if len(mlp.first) > 1 else None
    if mlp.is_swapped:
        up, gate = gate.chunk(2, -1) if up is None else (gate, up)
    if up is not None and up.dtype is not gate.dtype:
        gate, up = (one.to(torch.promote_types(gate.dtype, up.dtype)) for one in (gate, up))
    return children[mlp.down](package.gated_activation(gate, up, mlp.activation))


def _projections(module: nn.Module) -> dict[str, int]:
    widths = {name: getattr(child, "out_features", None) for name, child in module.named_children()}
    return {name: width for name, width in widths.items() if isinstance(width, int)}


@probes.once_for_each_kind
def _probe(module: nn.Module) -> _Mlp | None:
    widths, skipped = _projections(module), probes.activations_of(module)
    calls: list[tuple[str, Tensor, Tensor]] = []

    def project(name: str, x: Tensor) -> Tensor:
        shape = 2, max(1, 2048 // widths[name]), widths[name]  # values of all sizes, so that any limit shows
        out = probes.random(*shape) * (2 * probes.random(*shape)).exp() * torch.tensor([1, _HUGE]).view(2, 1, 1)
        calls.append((name, x, out.to(x.dtype).requires_grad_()))
        return calls[-1][2]

    members = {name: partial(project, name) for name in widths}
    activations = {one.name: partial(one.forward, getattr(module, one.name)) for one in skipped}
    twin = probes.stand_in(module, members | activations)
    probes.call(twin, probes.random(1, 2, 8).bfloat16())
    if len(skipped) > 1 or len(calls) not in (2, 3) or calls[-1][1].dtype != torch.bfloat16:
        return None
    calls.clear()
    x = probes.random(1, 2, 8)
    result = probes.call(twin, x)
    *first, (down, got, last) = calls
    if result is not last or any(given is not x for _, given, _ in first) or x._version or last._version:
        return None
    outputs, settings = [out for _, _, out in first], probes.settings_of(module)
    halves = outputs if len(outputs) == 2 else outputs[0].chunk(2, -1)
    for activation, is_swapped in itertools.product(_activations(settings), (False, True)):
        expected = gated_product(halves[is_swapped], halves[not is_swapped], activation)
        rounding = 1e-5 * (expected.abs() + (halves[0] * halves[1]).abs())
        if ((got - expected).abs() <= rounding).all() and probes.agrees(got[0], expected[0], outputs):
            names, arguments = tuple(name for name, _, _ in first), tuple(probes.parameters_of(module))
            return _Mlp(settings, arguments, names, is_swapped, activation, down, skipped)
    return None


def _activations(settings: probes.Settings) -> Iterator[str | ClampedGate]:
    limits = [float(one) for one in probes.numbers_in(settings, (int, float)) if 0 < one <= 64]
    yield from ACTIVATIONS
    for limit, alpha, offset, clamps_output in itertools.product(limits, [1.0, *limits], (0.0, 1.0), (False, True)):
        yield ClampedGate(limit, alpha, offset, clamps_output)
