"""Both passes: torch's fused attention, with the sinks added by the native ops.

Given the result and the log-sum-exp that count the sinks, the usual backward pass of attention is already right for q,
k and v: it finds the weights as exp(score - lse), and needs of the other weights only dot(grad_out, out).
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import blocks, flash, native, reference
from ._ops import add_op_namespace_prefix
from ._runtime import differentiable
from .scores import Scores

_SCORES = "Tensor? key_mask, Tensor? bounds, SymInt longest, SymInt? window, float scale"
_library = torch.library.Library(add_op_namespace_prefix("").removesuffix("::"), "FRAGMENT")


def _forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *settings: Any) -> tuple[Tensor, ...]:
    scores = Scores(*settings)
    out, lse = (flash if flash.takes(q, scores) else blocks).forward(q, k, v, scores)
    return native.add_sinks(out, lse, sinks)


def _backward(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *settings: Any
) -> tuple[Tensor, ...]:
    scores = Scores(*settings)
    return (flash if flash.takes(q, scores) else blocks).backward(grad_out, q, k, v, out, lse, scores)


def _one_op_in_graphs(schema: str, function: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """A pass loops over the length and looks at addresses, which a compiler must not trace."""
    name = _library.define(schema)
    _library.impl(name, lambda *given: tuple(x.contiguous() for x in function(*given)), "CompositeExplicitAutograd")
    op = getattr(getattr(torch.ops, _library.ns), name).default
    torch.library.register_fake(op, fake, lib=_library)
    return lambda *given: op(*given) if torch.compiler.is_compiling() else function(*given)


forward_pass = _one_op_in_graphs(
    f"attend(Tensor q, Tensor k, Tensor v, Tensor? sinks, {_SCORES}) -> (Tensor, Tensor)",
    _forward,
    lambda q, *_: (q.new_empty(q.shape), q.new_empty(q.shape[0], q.shape[2], q.shape[1], dtype=torch.float32)),
)
backward_pass = _one_op_in_graphs(
    f"attend_backward(Tensor grad_out, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, {_SCORES})"
    " -> (Tensor, Tensor, Tensor)",
    _backward,
    lambda grad_out, q, k, v, *_: (q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)),
)


class _Attend(torch.autograd.Function):
    """After the sinks come the fields of `Scores`."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        key_mask: Tensor | None,
        bounds: Tensor | None,
        longest: int,
        window: int | None,
        scale: float,
    ) -> Tensor:
        out, lse = forward_pass(q, k, v, sinks, key_mask, bounds, longest, window, scale)
        ctx.save_for_backward(q, k, v, sinks, key_mask, bounds, out, lse)
        ctx.numbers = longest, window, scale
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, key_mask, bounds, out, lse = ctx.saved_tensors
        grad_q = grad_k = grad_v = grad_sinks = None
        if any(ctx.needs_input_grad[:3]):
            grad_q, grad_k, grad_v = backward_pass(grad_out, q, k, v, out, lse, key_mask, bounds, *ctx.numbers)
        if ctx.needs_input_grad[3]:
            grad_sinks = native.sinks_grad(grad_out, out, lse, sinks)
        return grad_q, grad_k, grad_v, grad_sinks, None, None, None, None, None

    @staticmethod
    def replay(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *saved: Tensor | None) -> Tensor:
        return reference.attend(q, k, v, sinks, Scores(saved[0], saved[1], *ctx.numbers))


attend = differentiable("sink_attention", _Attend, lambda *given: forward_pass(*given)[0])
