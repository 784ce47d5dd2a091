"""The native phases and scan, bare or as one autograd node. It saves its inputs, the phases and the checkpoints."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._ops import ops
from .arguments import needs_gradient
from .mimo_operands import Recurrence, Scanned

_OPERANDS = Recurrence._fields.index("omega")  # the fields before it go to the scan op as they are


def scan(terms: Recurrence, pairing: str, want_last: bool, norm_width: int) -> Scanned:
    options = (pairing == "split", norm_width, want_last)
    if not needs_gradient(terms):
        return Scanned(*_forward(terms, *options, False)[0])
    tensors: Any = terms
    if torch.compiler.is_compiling():  # Dynamo refuses a node that gets one tensor twice
        tensors = [None if tensor is None else tensor.view_as(tensor) for tensor in terms]
    return Scanned(*_Scan.apply(*options, *tensors))


def _operands(terms: Recurrence) -> tuple[Tensor | None, ...]:
    now, later = (terms.dt, terms.dt) if terms.now is None else (terms.now, terms.later)
    return terms.x, terms.z, terms.b, terms.c, terms.log_decay, now, later, *terms[7:_OPERANDS]


def _forward(
    terms: Recurrence, split: bool, norm_width: int, want_last: bool, want_checkpoints: bool
) -> tuple[tuple[Tensor, ...], Tensor | None, Tensor]:
    """The fields of `Scanned` that are there, the phases and the checkpoints."""
    phases = None
    if terms.omega is not None:
        phases = ops.mimo_phases.default(terms.omega, terms.dt, terms.start, terms.restarts)
    y, last, checkpoints = ops.mimo_scan.default(
        *_operands(terms), phases, split, norm_width, terms.first, want_last, want_checkpoints
    )
    if not want_last:
        return (y,), phases, checkpoints
    return (y, last) if phases is None else (y, last, phases[:, -1].clone()), phases, checkpoints


def _turning(grad: Tensor, state: Tensor, angles: int, split: bool) -> Tensor:
    """The gradient of turning the state by each angle: [B, H, P, N] -> [B, H, K]."""
    half = state.shape[-1] // 2
    e = slice(0, angles) if split else slice(0, 2 * angles, 2)
    f = slice(half, half + angles) if split else slice(1, 2 * angles, 2)
    return (grad[..., f] * state[..., e] - grad[..., e] * state[..., f]).sum(-2)


def _add_to_last_sequence(turns: Tensor, constant: Tensor, restarts: Tensor | None) -> None:
    if restarts is None:
        turns.add_(constant[:, None])
    else:
        sequences = restarts.cumsum(1)
        turns.addcmul_((sequences == sequences[:, -1:]).to(turns.dtype)[..., None, None], constant[:, None])


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, split: bool, norm_width: int, want_last: bool, *tensors: Any) -> tuple[Tensor, ...]:
        terms = Recurrence(*tensors)
        results, phases, checkpoints = _forward(terms, split, norm_width, want_last, True)
        last = results[1].clone() if want_last and phases is not None else None  # a step may overwrite the result
        ctx.save_for_backward(*tensors[:-3], terms.restarts, phases, checkpoints, last)
        ctx.options = (split, norm_width, terms.start is not None, terms.first is not None)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *incoming: Any) -> tuple[Tensor | None, ...]:
        grad_y, grad_last, grad_phase = (*incoming, None, None)[:3]
        *tensors, restarts, phases, checkpoints, last = ctx.saved_tensors
        fields: list[Any] = [*tensors, None, None, restarts]  # of the start and the first U, only the presence matters
        terms = Recurrence(*fields)
        split, norm_width, has_start, has_first = ctx.options
        if grad_y is None:
            grad_y = terms.x.new_zeros(terms.x.shape[-1]).expand(terms.x.shape)
        *grads, turns, grad_first = ops.mimo_scan_backward.default(
            *_operands(terms), phases, split, norm_width, checkpoints, grad_y, grad_last, has_first
        )

        grad_omega = grad_dt = grad_start = None
        if phases is not None:
            # `turns` holds the last U and the last phase still. What they add is the same for each token they see.
            if grad_last is not None:
                turning = _turning(grad_last, last, phases.shape[-1], split)
                grad_phase = turning if grad_phase is None else turning + grad_phase
            if grad_phase is not None:
                _add_to_last_sequence(turns, grad_phase, restarts)
            if has_start:
                grad_start = turns[:, 0].clone()
            grad_omega, grad_dt = ops.mimo_phases_backward.default(terms.omega, terms.dt, turns)
        del turns
        if terms.now is None:
            both = grads[5].add_(grads[6])
            grad_dt = both if grad_dt is None else grad_dt.add_(both)
        grads = [None if tensor is None else grad for tensor, grad in zip(tensors[:_OPERANDS], grads, strict=True)]
        return None, None, None, *grads, grad_omega, grad_dt, grad_start, grad_first if has_first else None, None


class WithoutGradient(torch.autograd.Function):
    """Ties a step's result to its inputs, so that a backward pass fails instead of leaving them out."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, *inputs: Tensor | None) -> Tensor:
        return y.clone()

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> None:
        raise RuntimeError(NO_GRADIENT)


NO_GRADIENT = "mimo_step works in place and has no gradient; train with mimo_scan, and decode under torch.no_grad()"
