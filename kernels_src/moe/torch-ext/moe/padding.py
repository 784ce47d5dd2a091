"""Zero padding for widths that the CUDA kernels don't take. A zero weight adds nothing, whatever the gate does."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ._runtime.gates import Activation, apply_gate


def pad_last(tensor: Tensor, step: int) -> Tensor:
    return F.pad(tensor, (0, -tensor.shape[-1] % step))


class Padding(NamedTuple):
    """That of a projection, [experts, out, in]. Its outputs are padded in equal parts, so a gate stays with its up."""

    in_step: int
    out_step: int
    parts: int

    def pad_outputs(self, tensor: Tensor) -> Tensor:
        """Axis 1 of a weight, a bias or the second factor."""
        parts = tensor.movedim(1, -1).unflatten(-1, (self.parts, -1))
        return pad_last(parts, self.out_step).flatten(-2).movedim(-1, 1)

    def pad(self, weight: Tensor) -> Tensor:
        parts = weight.unflatten(1, (self.parts, -1))
        return F.pad(parts, (0, -parts.shape[3] % self.in_step, 0, -parts.shape[2] % self.out_step)).flatten(1, 2)

    def crop(self, padded: Tensor, shape: torch.Size) -> Tensor:
        experts, outputs, inputs = shape
        parts = padded.reshape(experts, self.parts, -1, padded.shape[2])
        return parts.narrow(2, 0, outputs // self.parts).narrow(3, 0, inputs).reshape(shape)

    def pad_factors(self, a: Tensor | None, b: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        return (None, None) if a is None or b is None else (pad_last(a, self.in_step), self.pad_outputs(b))


def paddings(step: int, gated: bool, interleaved: bool) -> tuple[Padding, Padding]:
    """Those of the up- and the down-projection."""
    up = Padding(step, 2 * step, 1) if interleaved else Padding(step, step, 2 if gated else 1)
    return up, Padding(step, step, 1)


def pad_activation(activation: Activation, inner: int, step: int, gated: bool, interleaved: bool) -> Activation:
    """A caller's function still gets the width that it expects."""
    if not callable(activation):
        return activation

    def padded(pre: Tensor) -> Tensor:
        if gated and not interleaved:
            pre = pre.unflatten(1, (2, -1))[:, :, :inner].flatten(1)
        else:
            pre = pre[:, : 2 * inner if gated else inner]
        return pad_last(apply_gate(pre, activation, gated, interleaved), step)

    return padded
