"""The adapter for attention layers that apply RoPE, and may norm q and k just before."""

import inspect
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .. import probes
from ..calls import TRACED
from ..deferred import value_of
from ..forwards import stock_forward
from ..plans import Forward, Plan, note_stock_call, plan_of
from .norm import Norm, Unnormed, deferring, plain_norm_of
from .rope import inside, rope_of

Site = tuple[dict[str, Any], str]  # a module's globals, and the name of one


def recognise(module: nn.Module) -> Plan | None:
    kind: type = type(module)
    if not (sites := _callees(kind)):
        has_method = any(name.startswith("apply_rotary") for name in vars(kind))
        return Plan("rowwise", reason="it has a method of its own for RoPE") if has_method else None
    known = [(site, rope) for site in sites if (rope := rope_of(site[0][site[1]])) and rope.is_known()]
    if not known:
        is_stock = all(_is_stock(names[name]) for names, name in sites)
        return Plan("rowwise", reason=f"its RoPE {probes.NO_FORMULA if is_stock else 'has been patched'}")
    for (names, name), rope in known:
        names[name] = rope.replacement
    norms = tuple(name for name, child in module.named_children() if type(_settings(child)) is Norm)
    deferred = _norms_before_rope(module, norms) if norms and probes.has_stock_code(module) else None
    return Plan("rowwise", partial(_run, [(*site, rope.replacement) for site, rope in known], deferred or ()))


def _run(sites: Any, norms: tuple[str, ...], attention: Any, stock: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if is_compiling():
        note_stock_call(attention, TRACED)
        return stock(attention, *args, **kwargs)
    for function in vars(attention).get("_kernel_funcs", {}).values():
        if function.forward.__func__ is not type(function).forward:
            note_stock_call(attention, "kernelize has given it another kernel")
            return stock(attention, *args, **kwargs)
    for names, name, replacement in sites:
        if names[name] is not replacement:
            note_stock_call(attention, f"{name} has been replaced")
            norms = ()
    outer = inside.attention, deferring.norms
    inside.attention, children = attention, attention._modules
    deferring.norms = norms and tuple([child for name in norms if plain_norm_of(child := children.get(name))])  # type: ignore[assignment]
    try:
        return stock(attention, *args, **kwargs)
    finally:
        inside.attention, deferring.norms = outer


def _is_stock(function: Any) -> bool:
    rope = rope_of(function)
    return probes.is_stock_code(function) if rope is None else probes.are_stock(rope.helpers)


def _settings(module: nn.Module) -> Any:
    plan = plan_of(module)
    return None if plan is None else plan.settings


@cache
def _callees(kind: type) -> list[Site]:
    """The globals by which a class of transformers' applies RoPE. A name alone only gives `report` a reason."""
    if not probes.is_stock_code(stock_forward(kind), "torch."):  # which may be under `torch.no_grad`
        return []
    bases = [base for base in kind.__mro__ if base.__module__.startswith("transformers.models.")]
    methods = [inspect.unwrap(one) for base in bases for one in vars(base).values() if inspect.isfunction(one)]
    sites = {
        (id(method.__globals__), name): (method.__globals__, name)
        for method in filter(probes.is_stock_code, methods)
        for name in method.__code__.co_names
        if name in method.__globals__
    }
    return [site for site in sites.values() if site[1].startswith("apply_rotary") or rope_of(site[0][site[1]])]


@probes.once_for_each_kind
def _norms_before_rope(module: nn.Module, norms: tuple[str, ...]) -> tuple[str, ...]:
    """Those whose results go nowhere else. The probe ends where the layer first reads what a stand-in lacks."""
    arrived: set[str] = set()
    spoiled: set[str] = set()

    class Watched(Unnormed):
        def compute(self) -> Tensor:
            spoiled.add(self.package)
            return self.x

    def norm(name: str, x: Any) -> Any:
        return Watched(name, value_of(x), None, _settings(getattr(module, name)))

    def project(width: int, x: Any) -> Tensor:
        return torch.zeros(*value_of(x).shape[:-1], width)

    def spy(heads: list[Any]) -> Any:
        arrived.update(one.package for one in heads if isinstance(one, Watched))
        plain = tuple(one.x if isinstance(one, Watched) else one for one in heads if one is not None)
        return plain if len(plain) > 1 else plain[0]

    children = {name: getattr(child, "out_features", None) for name, child in module.named_children()}
    members = {name: partial(project, width) for name, width in children.items() if width}
    twin = probes.stand_in(module, members | {name: partial(norm, name) for name in norms})
    _, *others = probes.parameters_of(module).values()
    arguments: dict[str, Any] = {one.name: None for one in others if one.default is one.empty}
    arguments["position_embeddings"] = torch.zeros(1, 2, 2), torch.zeros(1, 2, 2)
    inside.attention, inside.spy = twin, spy
    with suppress(Exception):
        inspect.unwrap(stock_forward(type(module)))(twin, torch.zeros(1, 2, 8), **arguments)
    inside.attention = inside.spy = None
    return tuple(name for name in norms if name in arrived - spoiled)
