"""Models and layers built on the ops. This folder is imported as `hub_kernels.models`.

Every name is imported at its first use, so the plain layers don't need transformers.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .lti import LtiSSM
    from .mamba3 import (
        Mamba3Cache,
        Mamba3CacheLayer,
        Mamba3Config,
        Mamba3Decoder,
        Mamba3ForCausalLM,
        Mamba3Mixer,
        Mamba3Model,
    )
    from .s5 import S5Layer
    from .xmc import XmcHead

__all__ = [
    "LtiSSM",
    "Mamba3Cache",
    "Mamba3CacheLayer",
    "Mamba3Config",
    "Mamba3Decoder",
    "Mamba3ForCausalLM",
    "Mamba3Mixer",
    "Mamba3Model",
    "S5Layer",
    "XmcHead",
]

# Each public name, and its module.
_HOMES = {
    "LtiSSM": "lti",
    "Mamba3Cache": "mamba3",
    "Mamba3CacheLayer": "mamba3",
    "Mamba3Config": "mamba3",
    "Mamba3Decoder": "mamba3",
    "Mamba3ForCausalLM": "mamba3",
    "Mamba3Mixer": "mamba3",
    "Mamba3Model": "mamba3",
    "S5Layer": "s5",
    "XmcHead": "xmc",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _HOMES[name] == "mamba3":
        from hub_kernels.integrations import transformers_error

        if error := transformers_error():
            raise error
    globals()[name] = value = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return __all__
