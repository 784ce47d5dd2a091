"""What PEFT's LoRA layers have in common."""

import sys
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ...plain import is_hooked
from ..forwards import stock_forward

CHILDREN = ("lora_A", "lora_B", "lora_dropout")
PROBED = "probe"  # the name of a stand-in's adapter
OWN_FORWARD = "its forward is not PEFT's"
OTHER_FORMULA = "this version of PEFT computes something else"
IDLE = "its adapters are merged or disabled"
VARIANT = "its adapter is a variant of LoRA, such as DoRA, or has a bias"
NOT_PLAIN = "a part of it has hooks, or is quantised or distributed"
TENSORS = (nn.Parameter, Tensor)

_HOME = "peft.tuners.lora.layer"


def is_a(module: nn.Module, name: str) -> bool:
    """Whether it is an instance of PEFT's class of this name."""
    return isinstance(module, getattr(sys.modules.get(_HOME), name, ()))


def has_peft_code(module: nn.Module) -> bool:
    return getattr(stock_forward(type(module)), "__globals__", {}).get("__name__") == _HOME


def weight_of(linear: Any, kinds: tuple[type, ...] = TENSORS) -> Tensor | None:
    """The weight of an `nn.Linear` whose call would do nothing but its product, or None."""
    if type(linear) is not nn.Linear or is_hooked(linear):
        return None
    weight = linear._parameters.get("weight")
    return weight if type(weight) in kinds else None


def linear_with(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight, linear._parameters["bias"] = nn.Parameter(weight), None if bias is None else nn.Parameter(bias)
    return linear


def stand_in(layer: Any, base: nn.Module, a: Tensor, b: Tensor, scale: float, settings: Mapping[str, Any]) -> Any:
    """A layer of the same class and settings around `base`, with one active adapter of plain LoRA."""
    twin = object.__new__(type(layer))
    vars(twin).update({name: one for name, one in vars(layer).items() if name != "_kernel_slot" and not callable(one)})
    nn.Module.__init__(twin)
    twin.base_layer = base
    for name, child in zip(CHILDREN, (linear_with(a), linear_with(b), nn.Identity()), strict=True):
        setattr(twin, name, nn.ModuleDict({PROBED: child}))
    state = {"_active_adapter": [PROBED], "_disable_adapters": False, "merged_adapters": [], "lora_variant": {}}
    vars(twin).update(state, scaling={PROBED: scale}, **settings)
    return twin
