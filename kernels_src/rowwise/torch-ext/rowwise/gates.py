"""The gated activations of dense MLPs, by the experts' formulas."""

from typing import Any

import torch
from torch import Tensor

from ._runtime import Obstacle, check_dtype, check_floats, checked_once, differentiable, native_op, runs_natively
from ._runtime.gates import (
    FUNCTIONS,
    ClampedGate,
    GateArguments,
    backward_arguments,
    check_activation,
    gate_arguments,
    gate_options,
    gated_product,
)
from .norms import obstacle_among


def gated_activation(gate: Tensor, up: Tensor | None = None, activation: str | ClampedGate = "silu") -> Tensor:
    """`activation(gate) * up`, in fp32 and rounded once. For its gradients it saves only the two.

    Args:
        gate, up: [..., width]. Without `up`, the last axis of `gate` holds the gate and then up.
        activation: "silu", "gelu", "gelu_tanh", "relu", "relu2", "identity" or a `ClampedGate`.

    Returns:
        A contiguous tensor like `up`.
    """
    obstacle, formula = _check(gate, up, activation)
    if not runs_natively("gated_activation", obstacle):
        return reference(gate, up, activation)
    return _gated(gate, up, formula)


@checked_once
def _check(gate: Tensor, up: Tensor | None, activation: str | ClampedGate) -> tuple[Obstacle, GateArguments]:
    check_floats("gate", gate, None)
    if gate.ndim == 0 or (up is None and gate.shape[-1] % 2):
        raise ValueError(f"expected gate with a last axis, of an even size if it holds up too, got {list(gate.shape)}")
    if up is not None:
        check_floats("up", up, gate.shape, gate)
        check_dtype("up", up, (gate.dtype,))
    if isinstance(activation, str) and activation not in FUNCTIONS:
        raise ValueError(
            f"expected one of the activations {', '.join(FUNCTIONS)}, got {activation!r}; apply any other yourself"
        )
    if not isinstance(activation, str) and not hasattr(activation, "clamp_output"):
        raise TypeError(f"expected activation as a name or a ClampedGate, got {type(activation).__name__}")
    check_activation(activation, True, False)
    return obstacle_among(gate, up), gate_arguments(activation, True, False)


def reference(gate: Tensor, up: Tensor | None, activation: str | ClampedGate) -> Tensor:
    if up is None:
        gate, up = gate[..., : gate.shape[-1] // 2], gate[..., gate.shape[-1] // 2 :]
    wide = torch.promote_types(gate.dtype, torch.float32)
    return gated_product(gate.to(wide), up.to(wide), activation).to(gate.dtype)


@native_op
def _gated_activation(gate: Tensor, up: Tensor | None, *_: Any) -> Tensor:
    return gate.new_empty((*gate.shape[:-1], gate.shape[-1] // 2) if up is None else gate.shape)


@native_op
def _gated_activation_backward(
    grad_out: Tensor, gate: Tensor, up: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor | None]:
    return gate.new_empty(gate.shape), None if up is None else up.new_empty(up.shape)


def _forward(gate: Tensor, up: Tensor | None, formula: GateArguments) -> Tensor:
    return _gated_activation(gate, up, formula[0], *formula[2:])


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None, formula: GateArguments) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.formula = formula
        return _forward(gate, up, formula)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        activation, _, *constants = backward_arguments(ctx.formula)
        return *_gated_activation_backward(grad_out, *ctx.saved_tensors, activation, *constants), None

    @staticmethod
    def replay(ctx: Any, gate: Tensor, up: Tensor | None) -> Tensor:
        return reference(gate, up, gate_options(ctx.formula)["activation"])


_gated = differentiable("gated_activation", _Gated, _forward)
