"""What happens between the two projections of an expert or an MLP: its names, its numbers and its formulas."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class ClampedGate(NamedTuple):
    """`swish(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`, with `swish(x) = x * sigmoid(alpha * x)`.

    With `clamp_output`, the first factor is `min(swish(gate), limit)` instead.
    """

    limit: float
    alpha: float = 1.0
    up_offset: float = 0.0
    clamp_output: bool = False


Activation = str | ClampedGate | Callable[[Tensor], Tensor]

# In the order of the enum in common/gate.h, where the two clamped activations follow.
FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}
_NUMBERS = {name: number for number, name in enumerate(FUNCTIONS)}
_CLAMPED_INPUT, _CLAMPED_OUTPUT = len(FUNCTIONS), len(FUNCTIONS) + 1
_UNGATED, _HALVES, _INTERLEAVED = range(3)

# activation, gating, alpha, limit, up_offset: the gate as the native ops take it.
GateArguments = tuple[int, int, float, float, float]
NO_GATE: GateArguments = (_NUMBERS["identity"], _UNGATED, 1.0, 0.0, 0.0)

# At a clamp's limit the kernels pass the gradient, as torch did before 2.14. A limit one fp32 step lower stops it.
_BACKWARD_LIMIT_SCALE = 1 - 2**-23 if torch.__version__ >= "2.14" else 1.0


def check_activation(activation: Activation, gated: bool, interleaved: bool) -> None:
    if isinstance(activation, str):
        if activation not in FUNCTIONS:
            raise ValueError(
                f"expected one of the activations {', '.join(FUNCTIONS)}, got {activation!r}; "
                "pass any other as a function of the up-projection's output"
            )
    elif isinstance(activation, tuple) and hasattr(activation, "clamp_output"):  # ours, or its twin in hub_kernels
        if not gated:
            raise ValueError("a ClampedGate needs gate and up columns, got gated=False; pass gated=True")
        if not activation.limit > 0 or not -math.inf < activation.alpha < math.inf:
            raise ValueError(f"expected a ClampedGate with a positive limit and a finite alpha, got {activation}")
    elif not callable(activation):
        raise TypeError(f"expected activation as a name, a ClampedGate or a function, got {type(activation).__name__}")
    if interleaved and not gated:
        raise ValueError("interleaved=True orders gate and up columns, got gated=False; drop one of the two")


def gate_arguments(activation: str | ClampedGate, gated: bool, interleaved: bool) -> GateArguments:
    gating = _INTERLEAVED if interleaved else _HALVES if gated else _UNGATED
    if isinstance(activation, str):
        return _NUMBERS[activation], gating, 1.0, 0.0, 0.0
    number = _CLAMPED_OUTPUT if activation.clamp_output else _CLAMPED_INPUT
    return number, gating, float(activation.alpha), float(activation.limit), float(activation.up_offset)


def gate_options(gate: GateArguments) -> dict[str, Any]:
    """The inverse of `gate_arguments`."""
    number, gating, alpha, limit, up_offset = gate
    clamped = ClampedGate(limit, alpha, up_offset, number == _CLAMPED_OUTPUT)
    activation = clamped if number >= _CLAMPED_INPUT else list(FUNCTIONS)[number]
    return {"activation": activation, "gated": gating != _UNGATED, "interleaved": gating == _INTERLEAVED}


def backward_arguments(gate: GateArguments) -> GateArguments:
    activation, gating, alpha, limit, up_offset = gate
    return activation, gating, alpha, limit * _BACKWARD_LIMIT_SCALE, up_offset


def apply_gate(pre: Tensor, activation: Activation, gated: bool, interleaved: bool) -> Tensor:
    """[rows, 2I] (or [rows, I] if not gated) -> [rows, I]."""
    if callable(activation):
        return _apply_function(pre, activation, pre.shape[1] // 2 if gated else pre.shape[1])
    if isinstance(activation, str) and not gated:
        return FUNCTIONS[activation](pre)
    gate, up = (pre[:, 0::2], pre[:, 1::2]) if interleaved else pre.chunk(2, dim=1)
    return gated_product(gate, up, activation)


def gated_product(gate: Tensor, up: Tensor, activation: str | ClampedGate) -> Tensor:
    if isinstance(activation, str):
        return FUNCTIONS[activation](gate) * up
    limit, alpha, up_offset, clamp_output = activation
    if clamp_output:
        gate = (gate * torch.sigmoid(alpha * gate)).clamp(max=limit)
    else:
        gate = gate.clamp(max=limit)
        gate = gate * torch.sigmoid(alpha * gate)
    return gate * (up.clamp(-limit, limit) + up_offset)


def _apply_function(pre: Tensor, function: Callable[[Tensor], Tensor], width: int) -> Tensor:
    act = function(pre)
    if act.shape != (pre.shape[0], width):
        raise ValueError(
            f"expected the activation to turn {list(pre.shape)} into {[pre.shape[0], width]}, got {list(act.shape)}; "
            "a function gets the whole up-projection, so with gated=True it combines gate and up itself"
        )
    return act.to(pre.dtype)
