"""The gates that the kernels have, in plain PyTorch. Probes compare with these, and so need no kernel."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.moe import ClampedGate

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "identity": lambda x: x,
}


def gated_product(gate: Tensor, up: Tensor, activation: str | ClampedGate) -> Tensor:
    if isinstance(activation, str):
        return ACTIVATIONS[activation](gate) * up
    limit, alpha, up_offset, clamps_output = activation
    gate = gate if clamps_output else gate.clamp(max=limit)
    return (gate * torch.sigmoid(alpha * gate)).clamp(max=limit) * (up.clamp(-limit, limit) + up_offset)
