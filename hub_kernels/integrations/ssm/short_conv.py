"""The adapter for LFM2's kind of layer: a short convolution between two gates."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.accelerate import force_accelerate_hooks

from ..block_probes import small_copy, stock_class, verdict
from ..plans import Forward, Plan
from .convolution import MOST_TAPS, Sequences, without_padding
from .native_or_stock import run_layer
from .stand_ins import WIDTH, Called, convolved, small_conv, trained_and_decoded


def is_short_conv(module: nn.Module) -> bool:
    return module._modules.keys() == {"in_proj", "conv", "out_proj"} and hasattr(module, "layer_idx")


def recognise(module: Any) -> Plan | None:
    if not is_short_conv(module) or (kind := stock_class(module)) is None:
        return None
    if reason := verdict(kind, [module], partial(_results, module)):
        return Plan("ssm", reason=reason)
    if module.conv.weight.shape[-1] > MOST_TAPS:
        return Plan("ssm", reason=f"the kernels take a convolution of at most {MOST_TAPS} tokens")
    return Plan("ssm", partial(run_layer, ("ssm",), _forward), owner=kind, covers=("conv",), restarts=True)


@force_accelerate_hooks("conv")
def _forward(
    layer: Any,
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Tensor | None = None,
    seq_idx: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    sequences = Sequences.of(layer, hidden_states, cache, attention_mask, kwargs | {"seq_idx": seq_idx})
    before, after, x = layer.in_proj(without_padding(hidden_states, attention_mask)).chunk(3, -1)
    out: Tensor = layer.out_proj(after * sequences.convolve(layer.conv, before * x, None))
    return out


def _results(layer: Any, stock: Forward) -> tuple[Tensor, Tensor]:
    parts = {"in_proj": Called(WIDTH, 3 * WIDTH), "out_proj": Called(WIDTH, WIDTH)}
    small = small_copy(layer, layer_idx=0, conv=small_conv(WIDTH, layer.conv.weight.shape[-1]), **parts)
    hidden, mask, results = trained_and_decoded(stock, small)
    before, after, x = small.in_proj(hidden * mask).chunk(3, -1)
    return results, torch.cat([small.out_proj(after * convolved(small.conv, before * x, None))] * 2, 1)
