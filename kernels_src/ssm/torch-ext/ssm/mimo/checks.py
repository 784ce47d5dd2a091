"""The selective scan's argument checks, shared by the native path and the reference."""

from collections.abc import Sequence

from torch import Tensor

from .._runtime import check_dtype, check_floats, check_tensor, show
from ..precision import precision_for
from .operands import Inputs, MimoState, state_shapes_for

_REQUIRED = ("x", "b", "c", "dt", "log_decay")


def check_inputs(inputs: Inputs, pairing: str, leading: tuple[str, ...]) -> None:
    """`leading` names the axes of x before the heads."""
    if pairing not in ("split", "adjacent"):
        raise ValueError(f"expected pairing 'split' or 'adjacent', got {pairing!r}")
    x, b, omega = inputs.x, inputs.b, inputs.omega
    check_tensor("x", x, (*leading, "heads", "width"))
    check_tensor("b", b, (*leading, "rank", "groups", "states"))
    if omega is not None:
        check_tensor("omega", omega, (*leading, "heads", "angles"))
    *outer, heads, width = x.shape
    rank, groups, states = b.shape[-3:]
    angles = 0 if omega is None else omega.shape[-1]

    values, keys, scalars = (*outer, heads, width), (*outer, rank, groups, states), (*outer, heads)
    biases, weights = (heads, rank, states), (heads, rank, width)
    shapes = (values, keys, keys, scalars, scalars, scalars, (*scalars, angles), values)
    per_head = (biases, biases, weights, weights, weights, (heads,), (heads, width))
    for name, tensor, shape in zip(Inputs._fields, inputs, shapes + per_head, strict=True):
        if tensor is not None or name in _REQUIRED:
            check_floats(name, tensor, shape, x)

    if heads == 0 or width == 0 or rank == 0 or groups == 0 or states == 0:
        raise ValueError(
            f"expected at least one head, channel, rank, group and state, got x {show(x.shape)} and b {show(b.shape)}"
        )
    if heads % groups:
        raise ValueError(f"expected a number of groups that divides the {heads} heads, got {groups}")
    if 2 * angles > states:
        raise ValueError(f"expected at most {states // 2} angles for {states} states, got {angles}; shorten omega")
    if angles > 0 and pairing == "split" and states % 2:
        raise ValueError(f"expected an even number of states with split pairing, got {states}; pad b and c")
    if inputs.w_z is not None and inputs.z is None:
        raise ValueError("expected z, the gate that w_z projects, got None; pass z or leave out w_z")


def check_same_dtype(inputs: Inputs) -> None:
    for name, tensor in (("b", inputs.b), ("c", inputs.c), ("z", inputs.z)):
        if tensor is not None:
            check_dtype(name, tensor, [inputs.x.dtype], "cast it like x")


def check_state(state: Sequence[Tensor], inputs: Inputs) -> None:
    if not isinstance(state, (tuple, list)) or len(state) != len(MimoState._fields):
        raise TypeError(
            f"expected state as (phase, state, k_prev, x_prev), got {type(state).__name__}; make one with mimo_state"
        )
    trapezoid = inputs.trap is not None or state[2] is not None or state[3] is not None
    needed = (inputs.omega is not None, True, trapezoid, trapezoid)
    for name, tensor, shape, required in zip(MimoState._fields, state, state_shapes_for(inputs), needed, strict=True):
        if tensor is not None or required:
            check_floats(f"state.{name}", tensor, shape, inputs.x)


def check_updatable(state: MimoState, x: Tensor) -> None:
    for name, tensor in zip(MimoState._fields, state, strict=True):
        if tensor is not None:
            check_dtype(
                f"state.{name}", tensor, [precision_for(x)], "it is updated in place, so cast it before decoding"
            )
