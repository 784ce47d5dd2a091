"""Recognises Mamba-2 mixers. Each family has its own copy of the class, and no family is imported for this."""

import inspect
import re
from functools import cache
from typing import Any

from torch import nn

from ...packing import MARKS
from ..compat import mamba2_head_drops_keywords
from ..plans import Forward, Plan, plan_of
from .forward import KNOWN_ATTRIBUTES, mixer_forward
from .packing import WithPacking

MIXERS = {
    "bamba": "BambaMixer",
    "falcon_h1": "FalconH1Mixer",
    "granitemoehybrid": "GraniteMoeHybridMambaLayer",
    "mamba2": "Mamba2Mixer",
    "nemotron_h": "NemotronHMamba2Mixer",
    "zamba2": "Zamba2MambaMixer",
}


def recognise(module: nn.Module) -> Plan | None:
    kind: type = type(module)
    return _plan_for(kind)


@cache
def _plan_for(kind: Any) -> Plan | None:
    for base in kind.__mro__:
        if not base.__module__.startswith("transformers.models."):
            continue
        if base.__name__ == "Mamba2ForCausalLM" and mamba2_head_drops_keywords():
            return Plan("ssm", _pass_packing, owner=base)
        if base.__name__ in MIXERS.values():
            if unknown := set(re.findall(r"\bself\.(\w+)", inspect.getsource(base.forward))) - KNOWN_ATTRIBUTES:
                return Plan("ssm", reason=f"it uses {', '.join(sorted(unknown))}")
            return Plan("ssm", _mix, owner=base, covers=("conv1d", "act"))
    return None


def _mix(mixer: Any, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    return mixer_forward(mixer, *args, **kwargs)


def _pass_packing(model: Any, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    if any(name in kwargs for name in MARKS) and all(plan_of(layer.mixer) for layer in model.backbone.layers):
        model = WithPacking(model, kwargs)
    return stock(model, *args, **kwargs)
