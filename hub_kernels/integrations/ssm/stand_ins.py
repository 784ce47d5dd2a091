"""What the probes of all recurrent layers share."""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN
from transformers.cache_utils import Cache, LinearAttentionLayer

from ..block_probes import values
from ..plans import Forward

WIDTH = 8  # of the hidden states
PIECES = (6, 1, 3)  # a prompt, a decoded token, and more after them


class Called:
    """In place of a child that our code calls as it is. Stock code also reads these names, for a fused path."""

    weight = bias = variance_epsilon = None

    def __init__(self, inputs: int, outputs: int) -> None:
        self._matrix = values(inputs, outputs, scale=inputs**-0.5)

    def __call__(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        return (x if gate is None else x * gate.cos().view(x.shape)) @ self._matrix


def small_conv(channels: int, taps: int) -> Any:
    weight = values(channels, 1, taps, scale=0.5)
    return SimpleNamespace(weight=weight, bias=values(channels), kernel_size=(taps,), groups=channels)


def convolved(conv: Any, x: Tensor, activation: str | None) -> Tensor:
    """The formula of the convolution, for x [B, T, C]."""
    y = F.conv1d(F.pad(x.mT, (conv.weight.shape[-1] - 1, 0)), conv.weight, conv.bias, groups=x.shape[2]).mT
    return y if activation is None else ACT2FN[activation](y)


def trained_and_decoded(stock: Forward, small: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Hidden states, their mask, and the results of stock code in training, followed by those in `PIECES`.

    The second row is large, to reach any limit, and the third starts with padding.
    """
    hidden = values(3, sum(PIECES), WIDTH)
    hidden[1] *= 8
    mask = torch.ones(hidden.shape[:2], dtype=torch.long, device="cpu")
    mask[2, :2] = 0
    small.training = True
    trained = stock(small, hidden, None, mask)
    small.training = False
    cache, (prompt, *rest) = Cache(layers=[LinearAttentionLayer()]), hidden.split(PIECES, 1)
    decoded = [stock(small, prompt, cache, mask[:, : PIECES[0]]), *(stock(small, one, cache, None) for one in rest)]
    return hidden, mask[..., None], torch.cat([trained, *decoded], 1)
