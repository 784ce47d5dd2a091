"""Finds out whether the kernels can fuse an experts module's gate.

A class's name says nothing about its formula, which a later transformers may change. So its `_apply_gate` is run once,
on probe values, and compared with each formula that the kernels have. Whatever matches none runs unfused.
"""

import itertools
import operator
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _disable_current_modes
from transformers import activations

from ...ops.moe import ClampedGate
from ...plain import is_hooked
from ..formulas import gated_product
from ..probes import is_stock_code

Activation = str | ClampedGate | Callable[[Tensor], Tensor]
GateReader = Callable[[Any], tuple[Activation, bool]]

# By exact type: a subclass may compute something else.
_ACTIVATIONS: dict[type | None, str] = {
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.FastGELUActivation: "gelu_tanh",
    activations.AccurateGELUActivation: "gelu_tanh",
    nn.ReLU: "relu",
    activations.ReLUSquaredActivation: "relu2",
    activations.LinearActivation: "identity",
}

# The attributes in which models keep a gate's constants. The probe values differ, to reveal which are read.
_LIMITS = {"limit": 3.25, "swiglu_limit": 5.5}
_ALPHAS = {"alpha": 1.375, "swiglu_alpha": 0.625}
_SETTINGS = ("_apply_gate", "act_fn", "has_gate", *_LIMITS, *_ALPHAS)


class _Formula(NamedTuple):
    """An activation by name or, without a name, a clamped gate whose constants are in the named attributes."""

    name: str = ""
    interleaved: bool = False
    limit: str = ""
    alpha: str = ""
    up_offset: float = 0.0
    clamp_output: bool = False


_BOTH = (False, True)
_FORMULAS = (
    *itertools.starmap(_Formula, itertools.product(dict.fromkeys(_ACTIVATIONS.values()), _BOTH)),
    *itertools.starmap(_Formula, itertools.product([""], _BOTH, _LIMITS, ["", *_ALPHAS], (0.0, 1.0), _BOTH)),
)
_UNFUSED = -1


def activation_name(act_fn: Any) -> str | None:
    """The name under which the kernels fuse an activation's module, if they do."""
    name = _ACTIVATIONS.get(type(act_fn))
    return None if name is None or is_hooked(act_fn) else name


def gate_reader(experts: Any) -> GateReader:
    """A quick `gate_of` for this module and its copies. It keeps the answer for as long as all that gave it stays."""
    gate, state = gate_of(experts), vars(experts)
    settings = [state.get(name) for name in _SETTINGS]
    is_elsewhere = any(name not in state and hasattr(experts, name) for name in (*_LIMITS, *_ALPHAS))
    if callable(gate[0]) or is_elsewhere:
        return gate_of
    act_type, apply_gate = type(experts._modules.get("act_fn")), type(experts)._apply_gate

    def read(experts: Any) -> tuple[Activation, bool]:
        if is_dynamo_compiling():
            return gate_of(experts)
        act_fn = experts._modules.get("act_fn")
        if type(act_fn) is not act_type or type(experts)._apply_gate is not apply_gate:
            return gate_of(experts)
        is_same = all(map(operator.is_, map(vars(experts).get, _SETTINGS), settings))
        return gate if is_same and (act_fn is None or not is_hooked(act_fn)) else gate_of(experts)

    return read


def gate_of(experts: Any) -> tuple[Activation, bool]:
    """The `activation` and `interleaved` arguments of the op. Constants are read anew, since they may be changed."""
    act_fn = getattr(experts, "act_fn", None)
    if isinstance(act_fn, nn.Module) and is_hooked(act_fn):
        return (experts._apply_gate if experts.has_gate else act_fn), False
    act_type = type(act_fn) if isinstance(act_fn, nn.Module) else nn.SiLU if act_fn is F.silu else None
    if not experts.has_gate:
        number = _recognise(None, act_type, False)
        return (experts.act_fn if number == _UNFUSED else _FORMULAS[number].name), False
    if "_apply_gate" in experts.__dict__:
        return experts._apply_gate, False

    unlimited = "limit" in experts.__dict__ and experts.limit is None
    number = _recognise(type(experts)._apply_gate, act_type, unlimited)
    if number == _UNFUSED:
        return experts._apply_gate, False
    name, interleaved, limit_name, alpha_name, up_offset, clamp_output = _FORMULAS[number]
    if name:
        return name, interleaved
    limit, alpha = getattr(experts, limit_name), getattr(experts, alpha_name) if alpha_name else 1.0
    if isinstance(limit, (int, float)) and isinstance(alpha, (int, float)) and limit > 0:
        return ClampedGate(limit, alpha, up_offset, clamp_output), interleaved
    return experts._apply_gate, False


def _recognise(apply_gate: Callable[..., Tensor] | None, act_type: type | None, unlimited: bool) -> int:
    """The formula's place in `_FORMULAS`. A number, because Dynamo takes that as a constant in every version."""
    return _search(apply_gate, act_type, unlimited)


# Keeps the probe out of compiled graphs, as `torch.compiler.assume_constant_result` does.
_recognise._dynamo_marked_constant = True  # type: ignore[attr-defined]


@cache
def _search(apply_gate: Callable[..., Tensor] | None, act_type: type | None, unlimited: bool) -> int:
    name = _ACTIVATIONS.get(act_type)
    if apply_gate is None:
        return _FORMULAS.index(_Formula(name)) if name else _UNFUSED
    if not is_stock_code(apply_gate):
        return _UNFUSED
    # The function gets a stand-in for the module. If it needs anything that is not there, it fails.
    stand_in = SimpleNamespace(**_LIMITS, **_ALPHAS)
    if name and act_type:
        stand_in.act_fn = act_type().forward
    if unlimited:
        stand_in.limit = None
    try:
        with _disable_current_modes():  # export would make the probe fake, and selective checkpointing would record it
            return _match(apply_gate, stand_in, name)
    except Exception:
        return _UNFUSED


def _match(apply_gate: Callable[..., Tensor], stand_in: SimpleNamespace, name: str | None) -> int:
    expected = apply_gate(stand_in, _probe())
    pre = _probe()
    for number, formula in enumerate(_FORMULAS):
        if formula.name in (name, "") and torch.allclose(_evaluate(formula, stand_in, pre), expected, 1e-5, 1e-9):
            return number
    return _UNFUSED


def _probe() -> Tensor:
    """Rows in which every pair of values, small to huge, meets as gate and up in either order of columns."""
    sizes = [0.0, 0.25, 1.0, 2.0, 3.0, 4.0, 6.0, 12.0, 50.0, 1e3, 6e4]
    values = sizes + [-size for size in sizes[1:]]
    rows = [[gate, up, up, gate] for gate, up in itertools.product(values, values)]
    rows += [[first, second, 1.5, -2.5] for first, second in itertools.product(values, values)]
    return torch.tensor(rows, dtype=torch.float32, device="cpu")


def _evaluate(formula: _Formula, stand_in: SimpleNamespace, pre: Tensor) -> Tensor:
    gate, up = (pre[:, 0::2], pre[:, 1::2]) if formula.interleaved else pre.chunk(2, dim=1)
    if formula.name:  # Its own rounding, since the probe reaches values at which the ways to write a GELU differ.
        activated: Tensor = stand_in.act_fn(gate)
        return activated * up
    limit, alpha = _LIMITS[formula.limit], _ALPHAS.get(formula.alpha, 1.0)
    return gated_product(gate, up, ClampedGate(limit, alpha, formula.up_offset, formula.clamp_output))
