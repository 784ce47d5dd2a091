"""Turns our Mamba-2 mixer on and off.

Each family has its own copy of the mixer's class, which gets a hook. A mixer follows `enable()` and `disable()`, unless
it holds a choice of its own from `enable(model)` or `disable(model)`. No family is imported for this: one that is
imported later gets its hook when a model is built.
"""

import inspect
import logging
import re
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import transformers
from packaging.version import Version
from torch import nn
from transformers import PreTrainedModel

from .._choice import Choice, wrap_forward
from .._hooks import alive, wrap
from .forward import KNOWN_ATTRIBUTES, mixer_forward
from .packing import KEYWORDS, WithPacking

MIXERS = {
    "bamba": "BambaMixer",
    "falcon_h1": "FalconH1Mixer",
    "granitemoehybrid": "GraniteMoeHybridMambaLayer",
    "mamba2": "Mamba2Mixer",
    "nemotron_h": "NemotronHMamba2Mixer",
    "zamba2": "Zamba2MambaMixer",
}

_log = logging.getLogger(__name__)
_for_all_models = False


def enable(model: nn.Module | None) -> None:
    _switch(model, ours=True)


def disable(model: nn.Module | None) -> None:
    _switch(model, ours=False)


def _switch(model: nn.Module | None, *, ours: bool) -> None:
    global _for_all_models
    kinds = _imported_kinds()
    if model is None:
        _for_all_models = ours
        if ours:
            _watch_new_models()
            for kind in kinds:
                _install(kind)
        for module in alive(nn.Module) if kinds else ():
            vars(module).pop("_mixer_choice", None)
        return
    for module in model.modules():
        for kind in kinds:
            if isinstance(module, kind):
                _install(kind)
                vars(module)["_mixer_choice"] = Choice(ours)


def _imported_kinds() -> list[type]:
    modules = (sys.modules.get(f"transformers.models.{family}.modeling_{family}") for family in MIXERS)
    return [
        kind for module, name in zip(modules, MIXERS.values(), strict=True) if (kind := getattr(module, name, None))
    ]


@cache
def _watch_new_models() -> None:
    wrap(PreTrainedModel, "post_init", _install_for_new_model)


def _install_for_new_model(original: Callable[..., None], model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    for kind in _imported_kinds() if _for_all_models else ():
        _install(kind)


@cache
def _install(kind: Any) -> None:
    """The hook stays, and changes no model's behaviour while nothing is enabled."""
    if unknown := _attributes_in_use(kind.forward) - KNOWN_ATTRIBUTES:
        _log.warning(
            "%s keeps transformers' own code, which uses what hub_kernels doesn't know of: %s. Update hub-kernels.",
            kind.__name__,
            ", ".join(sorted(unknown)),
        )
        return
    kind._mixer_choice = None
    wrap_forward(kind, _mix)
    if kind.__name__ == MIXERS["mamba2"] and Version(transformers.__version__) < Version("5.25.1"):
        wrap_forward(transformers.Mamba2ForCausalLM, _pass_packing)


def _attributes_in_use(method: Callable[..., Any]) -> set[str]:
    try:
        return set(re.findall(r"\bself\.(\w+)", inspect.getsource(method)))
    except OSError:  # an application that ships without sources
        return set()


def _is_ours(mixer: Any) -> bool:
    choice = mixer._mixer_choice
    return _for_all_models if choice is None else choice.ours


def _mix(original: Callable[..., Any], mixer: Any, *args: Any, **kwargs: Any) -> Any:
    return (mixer_forward if _is_ours(mixer) else original)(mixer, *args, **kwargs)


def _pass_packing(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if any(name in kwargs for name in KEYWORDS) and all(_is_ours(layer.mixer) for layer in model.backbone.layers):
        model = WithPacking(model, kwargs)
    return original(model, *args, **kwargs)
