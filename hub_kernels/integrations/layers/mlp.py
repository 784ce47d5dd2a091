"""The adapter for gated MLPs, shared experts among them. It calls their projections, so PEFT and hooks still work."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...ops.moe import ClampedGate
from ...plain import is_hooked
from .. import probes
from ..calls import in_order, native_for
from ..formulas import ACTIVATIONS, gated_product
from ..plans import Forward, Plan, note_stock_call


class _Mlp(NamedTuple):
    settings: probes.Settings
    arguments: tuple[str, ...]
    first: tuple[str, ...]  # the projections of the input, in the order of their calls
    is_swapped: bool  # up comes before the gate
    activation: str | ClampedGate
    down: str
    skipped: tuple[str, ...]  # the activation, if it is a child


def recognise(module: nn.Module) -> Plan | None:
    if not 2 <= len(module._modules) <= 4 or len(_projections(module)) < 2 or not probes.has_stock_code(module):
        return None
    mlp = _probe(module)
    return None if mlp is None else Plan("rowwise", partial(_run, mlp), covers=mlp.skipped)


def _run(mlp: _Mlp, module: Any, stock: Forward, /, *args: Any, **kwargs: Any) -> Any:
    given, children = in_order(mlp.arguments, args, kwargs) if kwargs else args, module._modules
    if (package := native_for(module, given[0] if len(given) == 1 else None)) is None:
        return stock(module, *args, **kwargs)
    if not mlp.settings.items() <= vars(module).items() or module._kernel_slot.stale:
        probes.note_change(module)
        return stock(module, *args, **kwargs)
    if mlp.skipped and is_hooked(children[mlp.skipped[0]]):
        note_stock_call(module, "its activation has hooks")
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
    widths = _projections(module)
    skipped = {name: child for name, child in module.named_children() if probes.is_activation(child)}
    calls: list[tuple[str, Tensor, Tensor]] = []

    def project(name: str, x: Tensor) -> Tensor:
        rows = max(2, 2048 // widths[name])  # values of all sizes, so that any limit shows
        out = probes.random(1, rows, widths[name]) * (2 * probes.random(1, rows, widths[name])).exp()
        calls.append((name, x, out.to(x.dtype).requires_grad_()))
        return calls[-1][2]

    members = {name: partial(project, name) for name in widths}
    activations = {name: partial(type(child).forward, child) for name, child in skipped.items()}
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
        if probes.agrees(got, expected, outputs) and ((got - expected).abs() <= rounding).all():
            names, arguments = tuple(name for name, _, _ in first), tuple(probes.parameters_of(module))
            return _Mlp(settings, arguments, names, is_swapped, activation, down, tuple(skipped))
    return None


def _activations(settings: probes.Settings) -> Iterator[str | ClampedGate]:
    limits = [float(one) for one in probes.numbers_in(settings, (int, float)) if 0 < one <= 64]
    yield from ACTIVATIONS
    for limit, alpha, offset, clamps_output in itertools.product(limits, [1.0, *limits], (0.0, 1.0), (False, True)):
        yield ClampedGate(limit, alpha, offset, clamps_output)
