"""The adapter for decoder layers that add a branch to the residual and then norm the sum."""

import itertools
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from .. import probes
from ..calls import REFUSALS, native_for
from ..deferred import Deferred, View
from ..plans import Forward, Plan, note_stock_call, plan_of
from .norm import Norm, plain_norm_of

_SUMS = (Tensor.add, Tensor.__add__, torch.add)
_MOST_BRANCHES = 4


class _Fusion:
    """One call of a layer. The sum also computes the norm, which is handed out when the layer asks for it."""

    def __init__(self, package: Any, branch: Any, module: Any, norm: Norm) -> None:
        self.package, self.branch, self.module, self.norm = package, branch, module, norm
        self.total: Tensor | None = None
        self.normed: Tensor | None = None

    def run_branch(self, *args: Any, **kwargs: Any) -> Any:
        out = self.branch(*args, **kwargs)
        if type(out) is tuple and type(out[0]) is Tensor:
            return _Branch(self, out[0], 1.0), *out[1:]
        return _Branch(self, out, 1.0) if type(out) is Tensor else out

    def add(self, branch: "_Branch", residual: Any) -> Any:
        x, norm = branch.x, self.norm
        if type(residual) is Tensor and branch.is_pending():
            wider = residual if residual.dtype.itemsize > x.dtype.itemsize else x
            weight, dtype = norm.weight_and_dtype(self.module, wider)
            if dtype is wider.dtype and (wider is residual or x.dtype is residual.dtype):
                with suppress(*REFUSALS):
                    self.normed, self.total = self.package.add_rms_norm(
                        x, residual, weight, norm.eps, weight_offset=norm.offset, scale=branch.scale
                    )
                    return self.total
        return residual + branch.value()

    def run_norm(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        total, normed, self.total, self.normed = self.total, self.normed, None, None
        if total is not None and x is total and not (args or kwargs) and (total.is_inference() or total._version == 0):
            return normed
        return self.module(x, *args, **kwargs)


class _Branch(Deferred):
    def __init__(self, fusion: _Fusion, x: Tensor, scale: float) -> None:
        self.fusion, self.x, self.scale = fusion, x, scale

    def compute(self) -> Tensor:
        return self.x if self.scale == 1 else self.x * self.scale

    def __mul__(self, factor: Any) -> Any:
        if type(factor) in (int, float) and self.is_pending():
            return _Branch(self.fusion, self.x, self.scale * factor)
        return self.value() * factor

    def __add__(self, residual: Any) -> Any:
        return self.fusion.add(self, residual)

    __rmul__, __radd__ = __mul__, __add__

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _SUMS and not kwargs and type(args[1]) is cls:
            return args[1].fusion.add(args[1], args[0])
        return super().__torch_function__(function, types, args, kwargs)


def recognise(module: nn.Module) -> Plan | None:
    if not isinstance(module, GradientCheckpointingLayer) or not probes.has_stock_code(module):
        return None
    plans = {name: plan_of(child) for name, child in module.named_children()}
    norms = tuple(name for name, plan in plans.items() if plan and type(plan.settings) is Norm)
    pair = _probe(module, norms) if norms else None
    return None if pair is None else Plan("rowwise", partial(_run, *pair))


def _run(branch: str, norm: str, layer: Any, stock: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if (package := native_for(layer, args[0] if args else kwargs.get("hidden_states"))) is not None:
        children = layer._modules
        if branch in children and (form := plain_norm_of(children.get(norm))) is not None:
            fusion = _Fusion(package, children[branch], children[norm], form)
            return stock(View(layer, {branch: fusion.run_branch, norm: fusion.run_norm}), *args, **kwargs)
        note_stock_call(layer, "the sum is not fused with a norm that has hooks or stock code")
    return stock(layer, *args, **kwargs)


@probes.once_for_each_kind
def _probe(module: nn.Module, norms: tuple[str, ...]) -> tuple[str, str] | None:
    """A branch and a norm whose fusion takes place, and changes nothing. Each child is a simple function here."""
    names = [name for name, _ in module.named_children()]
    branches = [name for name in names if name not in norms]
    if len(branches) > _MOST_BRANCHES:
        return None
    x, tensors = probes.random(1, 3, 8), {name: probes.random(1) for name in probes.tensors_of(module)}
    _, *others = probes.parameters_of(module).values()
    arguments = {one.name: None for one in others if one.default is one.empty}

    def run(layer: Any) -> Any:
        with suppress(Exception):
            out = probes.call(layer, x.clone(), **arguments)
            results = out if isinstance(out, tuple) else (out,)
            return None if any(isinstance(one, Deferred) for one in results) else results[0].view(x.shape)

    for paired in itertools.product((False, True), repeat=len(branches)):
        pairs = set(itertools.compress(branches, paired))
        children = {name: _Child(place, name in pairs) for place, name in enumerate(names)}
        twin = probes.stand_in(module, {**tensors, **children, "training": False})
        if (expected := run(twin)) is None:
            continue
        opaque = [name for name in names if not children[name].is_inspected]
        for branch, norm in itertools.product(opaque, norms):
            if branch != norm and norm in opaque and _fuses(twin, branch, norm, run, expected):
                return branch, norm
        break
    return None


class _Child:
    """Notes if the layer asks for its class or an attribute, since a `View` would give another answer."""

    def __init__(self, place: int, is_paired: bool) -> None:
        self.place, self.is_paired, self.is_inspected = place, is_paired, False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(one, Deferred) for one in (*args, *kwargs.values())):
            raise TypeError("a branch must not reach another child")
        out = torch.sin((args[0] if args else kwargs["hidden_states"]) + self.place)
        return (out, None) if self.is_paired else out

    def __getattribute__(self, name: str) -> Any:
        if name not in ("place", "is_paired", "is_inspected"):
            self.is_inspected = True
        return object.__getattribute__(self, name)


def _fuses(twin: Any, branch: str, norm: str, run: Any, expected: Tensor) -> bool:
    apply_norm, steps = getattr(twin, norm), []

    def add_rms_norm(x: Tensor, residual: Tensor, *_: Any, scale: float, **__: Any) -> tuple[Tensor, Tensor]:
        steps.append("fused")
        return apply_norm(residual + scale * x), residual + scale * x

    form = Norm({}, (), "", 0.0, 0.0, 1, {}, False, {(torch.float32, None): torch.float32})
    package = SimpleNamespace(add_rms_norm=add_rms_norm)
    fusion = _Fusion(package, getattr(twin, branch), lambda *_: steps.append("apart"), form)
    got = run(View(twin, {branch: fusion.run_branch, norm: fusion.run_norm}))
    return steps == ["fused"] and fusion.total is None and probes.is_close(got, expected)
