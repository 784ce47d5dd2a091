"""The native ops, each given by the shapes of its results. sinks.h and decode.h say what they compute."""

from typing import Any

from torch import Tensor

from ._runtime import native_op


@native_op
def add_sinks(out: Tensor, lse: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    return out.new_empty(out.shape), lse.new_empty(lse.shape)


@native_op
def decode(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape)


@native_op
def sinks_grad(grad_out: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    return sinks.new_empty(sinks.shape)
