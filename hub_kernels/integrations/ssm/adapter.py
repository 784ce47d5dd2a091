"""Recognises Mamba-2 mixers. Each family has its own copy of the class, and no family is imported for this."""

import inspect
import re
from functools import cache
from typing import Any

from torch import nn

from ..plans import Forward, Plan
from .forward import KNOWN_ATTRIBUTES, mixer_forward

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
        if base.__name__ in MIXERS.values():
            if unknown := set(re.findall(r"\bself\.(\w+)", inspect.getsource(base.forward))) - KNOWN_ATTRIBUTES:
                return Plan("ssm", reason=f"it uses {', '.join(sorted(unknown))}")
            return Plan("ssm", _mix, owner=base, covers=("conv1d", "act"))
    return None


def _mix(mixer: Any, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    return mixer_forward(mixer, *args, **kwargs)
