"""Zero padding for widths that the CUDA kernels don't take. A zero weight adds nothing, whatever the gate does."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from ._runtime.gates import Activation, apply_gate
from .weight import Weight


def pad_last(tensor: Tensor, step: int) -> Tensor:
    return F.pad(tensor, (0, -tensor.shape[-1] % step))


def pad_up_features(tensor: Tensor, step: int, gated: bool, interleaved: bool) -> Tensor:
    """Pads axis 1 of the up-projection's weight or bias, and keeps each gate paired with its up."""
    tensor = tensor.movedim(1, -1)
    if gated and not interleaved:
        tensor = pad_last(tensor.unflatten(-1, (2, -1)), step).flatten(-2)
    else:
        tensor = pad_last(tensor, 2 * step if gated else step)
    return tensor.movedim(-1, 1)


def pad_weight(weight: Weight, step: int, pad_outputs: Callable[[Tensor], Tensor]) -> Weight:
    data, a, b, scale = weight
    factors = (None, None) if a is None or b is None else (pad_last(a, step), pad_outputs(b))
    return Weight(pad_last(pad_outputs(data), step), *factors, scale)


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
