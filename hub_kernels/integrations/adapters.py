"""The table of adapters. Each is a module with a function `recognise(module) -> Plan | None`."""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import nn

    from .plans import Plan


class Adapter(NamedTuple):
    kernel: str  # empty for one that only mends stock code, which comes with any other and isn't reported
    module: str
    # Used only if `enable` gets a model and the kernel's name. It is for torch's layers, and needs no transformers.
    on_request: bool = False
    # For experts that read no config. A name that was given as `experts_implementation` overrules `enable()`.
    follows_name: bool = False

    def load(self) -> Callable[["nn.Module"], "Plan | None"]:
        recognise: Callable[[nn.Module], Plan | None] = import_module(self.module, __package__).recognise
        return recognise


# Where several recognise one layer, each gets the next in place of the stock `forward`.
ADAPTERS = (
    Adapter("", ".packing.adapter"),
    Adapter("", ".packed.adapter"),
    Adapter("attention", ".attention.adapter"),
    Adapter("moe", ".moe.forward"),
    Adapter("moe", ".moe.blocks", follows_name=True),
    Adapter("moe", ".lora.experts", follows_name=True),
    Adapter("mra", ".mra.adapter"),
    Adapter("ssm", ".ssm.adapter"),
    Adapter("ssm", ".ssm.short_conv"),
    Adapter("ssm", ".ssm.conv_calls"),
    Adapter("delta", ".delta.adapter"),
    Adapter("gemm", ".loss.head"),
    Adapter("gemm", ".lora.linear"),
    Adapter("gemm", ".linear"),
    Adapter("rowwise", ".loss.logits"),
    Adapter("rowwise", ".layers.norm"),
    Adapter("rowwise", ".layers.attention"),
    Adapter("rowwise", ".layers.mlp"),
    Adapter("rowwise", ".layers.router"),
    Adapter("rowwise", ".layers.residual"),
    Adapter("attention", ".generation.adapter"),
    Adapter("rowwise", ".layer_norm", on_request=True),
)
