"""Reads the low-rank term of one of PEFT's `ParamWrapper`s over a stack of experts, as views of its parameters."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...ops._dispatch import kernel_for
from .. import probes
from ..forwards import stock_forward
from . import layers

MAX_RANK = 256

_orders: dict[tuple[object, ...], bool | str] = {}


class Term(NamedTuple):
    """The fields of a `Weight` after its data."""

    a: Tensor
    b: Tensor
    scale: float


def term_of(wrapper: Any, is_flipped: bool, device: torch.device) -> Term | str:
    """The sum of the active adapters, or why PEFT has to apply them. If flipped, the op's weight gets `(B @ A).mT`."""
    if wrapper.disable_adapters or wrapper.merged:
        return layers.IDLE
    if not hasattr(kernel_for("moe", device), "Weight"):
        return "this version of moe is too old: run `hub-kernels lock` again"
    terms = []
    for name, first, second in factors_of(wrapper):
        scale = wrapper.scaling[name]
        if type(first) not in layers.TENSORS or type(second) not in layers.TENSORS or first.device != device:
            return "its adapter is distributed, or on another device"
        if name in wrapper.lora_variant or type(scale) not in (float, int):
            return layers.VARIANT
        terms.append(_viewed(first, second, scale, wrapper.num_experts, is_flipped))
    if not terms:
        return "it has no active adapter"
    term = terms[0] if len(terms) == 1 else _joined(terms)
    return term if term.a.shape[1] <= MAX_RANK else f"its rank is above {MAX_RANK}"


def factors_of(wrapper: Any) -> list[tuple[str, Tensor, Tensor]]:
    """Of each active adapter. PEFT never calls the modules that hold them, so their hooks don't count."""
    firsts, seconds = wrapper._modules["lora_A"]._modules, wrapper._modules["lora_B"]._modules
    return [(name, firsts[name].weight, seconds[name].weight) for name in wrapper.active_adapters if name in firsts]


def _viewed(first: Tensor, second: Tensor, scale: float, count: int, is_flipped: bool) -> Term:
    """PEFT keeps A as [E * r, in], and B as [out, r * E]."""
    a, b = first.reshape(count, -1, first.shape[1]), second.reshape(second.shape[0], -1, count)
    return Term(b.permute(2, 1, 0), a.mT, scale) if is_flipped else Term(a, b.permute(2, 0, 1), scale)


def _joined(terms: list[Term]) -> Term:
    return Term(torch.cat([one.a * one.scale for one in terms], 1), torch.cat([one.b for one in terms], 2), 1.0)


def innermost(module: Any) -> Any:
    """The module inside any number of wrappers."""
    while (inner := module._modules.get("base_layer")) is not None:
        module = inner
    return module


def adds_transposed(wrapper: Any) -> bool | str:
    """Whether PEFT adds `(B @ A).mT` to the stored weights, or `B @ A`; or why it has to run its own code."""
    if not layers.is_a(wrapper, "ParamWrapper") or not layers.has_peft_code(wrapper):
        return layers.OWN_FORWARD
    if wrapper.num_experts < 2:
        return "it adapts a single matrix"
    kind, base = type(wrapper), innermost(wrapper)
    flags = tuple((name, one) for name, one in vars(wrapper).items() if type(one) is bool and name != "training")
    key = kind, stock_forward(kind), kind.get_delta_weight, flags, getattr(base, "is_transposed", None)
    if key not in _orders:
        _orders[key] = _probe(wrapper, base)
    return _orders[key]


class _Stack(nn.Module):
    def __init__(self, base: nn.Module, weight: Tensor) -> None:
        super().__init__()
        vars(self).update(probes.settings_of(base))
        self.stack = nn.Parameter(weight, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.stack * x


def _probe(wrapper: Any, base: nn.Module) -> bool | str:
    """The weights are square, so that only the values can tell."""
    count, rank, width, scale = 3, 2, 5, 0.75
    weight, x = probes.random(count, width, width), probes.random(count, width, width)
    a, b = probes.random(count * rank, width), probes.random(width, rank * count)
    sizes = {"num_experts": count, "in_features": width, "out_features": width, "r": {layers.PROBED: rank}}
    twin = layers.stand_in(wrapper, _Stack(base, weight), a, b, scale, sizes | {"parameter_name": "stack"})
    delta, result = twin.get_delta_weight(layers.PROBED), probes.call(twin, x)
    for is_flipped in (False, True):
        term = _viewed(a, b, scale, count, is_flipped)
        expected = term.scale * term.b @ term.a
        if probes.is_close(delta, expected) and probes.is_close(result, (weight + expected) * x):
            return is_flipped
    return layers.OTHER_FORMULA
