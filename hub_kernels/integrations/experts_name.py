"""Keeps the choice for experts where transformers keeps it: as the name of an implementation in the model's config.

Where a name came from is kept in the name itself, which follows a config through copies and is never saved with it.
"""

import logging
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, Literal, Self

from torch import nn

from ._hooks import wrap
from .compat import default_experts
from .packed.tensor import is_readable

OURS = "hub_kernels"

_ATTRIBUTE = "_experts_implementation_internal"  # the public one also overwrites the choices of sub-configs
_log = logging.getLogger(__name__)
_era = 0  # counts the calls of `disable()`, which can't reach a config that has no model


class Name(str):
    """The name of an implementation. One that `enable` has set knows the one that it replaced."""

    text: str  # for Dynamo, which in torch 2.11 finds a subclass of str unequal to every string
    origin: Literal["default", "asked", "enable"]
    replaced: str | None
    era: int

    def __new__(cls, text: str, origin: Literal["default", "asked", "enable"], replaced: str | None = None) -> Self:
        name = super().__new__(cls, text)
        name.text, name.origin, name.replaced, name.era = str(text), origin, replaced, _era
        return name

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled model must load where this package is absent.
        stock = (self.replaced or "eager") if self.origin == "enable" else self
        return str, (default_experts() if stock == OURS else str(stock),)


def is_experts(module: nn.Module) -> bool:
    """Whether the module's class has the decorator `use_experts_implementation`."""
    return {"config", "has_gate", "is_transposed"} <= vars(module).keys()


def is_quantised(experts: nn.Module) -> bool:
    """By another library. A DTensor is a wrapper too, but the experts are called with its local part."""
    return not all(is_readable(getattr(weight, "_local_tensor", weight)) for weight in experts.parameters())


def name_of(experts: Any) -> str | None:
    """The implementation that these experts use now. It can change at any time."""
    return _text(experts.config._experts_implementation_internal)


def is_named_otherwise(module: nn.Module) -> bool:
    """Whether these are experts that run another implementation, whatever their plan."""
    return is_experts(module) and name_of(module) != OURS


def is_ours_asked_for(module: nn.Module) -> bool | None:
    """Whether the name that was given for a module's config is ours. None if there is no such name."""
    name = getattr(vars(module).get("config"), _ATTRIBUTE, None)
    return name == OURS if isinstance(name, Name) and name.origin == "asked" else None


def switchable_configs(modules: Iterable[nn.Module]) -> list[Any]:
    """The configs that the experts among these modules read, except those that quantised experts read too."""
    experts = list(filter(is_experts, modules))
    quantised = {id(module.config) for module in experts if is_quantised(module)}
    return list({id(module.config): module.config for module in experts if id(module.config) not in quantised}.values())


def switch_on(modules: Iterable[nn.Module], *, only_defaults: bool) -> None:
    for config in switchable_configs(modules):
        name = getattr(config, _ATTRIBUTE)
        if name != OURS and (not only_defaults or _is_default(name)):
            setattr(config, _ATTRIBUTE, Name(OURS, "enable", name))
        elif name == default_experts() and not isinstance(name, Name):
            _warn_of_unknown_origin()


def switch_off(modules: Iterable[nn.Module], *, everywhere: bool) -> None:
    """Our name, where it was asked for, outlasts `disable()` but not `disable(model)`."""
    global _era
    _era += everywhere
    for experts in filter(is_experts, modules):
        _switch_back(experts.config)
        if not everywhere and name_of(experts) == OURS:
            setattr(experts.config, _ATTRIBUTE, Name(default_experts(), "asked"))


def release_quantised(modules: Iterable[nn.Module]) -> None:
    """Experts are quantised after the model is made. They have other implementations, and `generate` reads the name."""
    for experts in filter(is_experts, modules):
        if is_quantised(experts):
            _switch_back(experts.config)


@cache
def install() -> None:
    from transformers import PreTrainedModel
    from transformers.integrations.moe import ExpertsInterface

    from .moe.forward import experts_forward

    ExpertsInterface.register(OURS, experts_forward)
    wrap(PreTrainedModel, "get_correct_experts_implementation", _with_origin)
    wrap(ExpertsInterface, "get_interface", _by_text)


def _text(name: str | None) -> str | None:
    return name.text if isinstance(name, Name) else name


def _by_text(original: Callable[..., Any], interface: object, experts_implementation: str | None, default: Any) -> Any:
    return original(interface, _text(experts_implementation), default)


def _switch_back(config: Any) -> None:
    name = getattr(config, _ATTRIBUTE)
    if isinstance(name, Name) and name.origin == "enable":
        setattr(config, _ATTRIBUTE, name.replaced)


def _is_default(name: str | None) -> bool:
    return name.origin == "default" if isinstance(name, Name) else name in (None, "auto")


def _with_origin(original: Callable[..., str], model: nn.Module, requested_experts: str | None) -> str:
    requested = requested_experts
    if isinstance(requested, Name) and requested.origin == "enable" and requested.era != _era:
        requested = requested.replaced
    name = original(model, requested)
    if isinstance(name, Name):
        return name
    is_default = requested is None or (isinstance(requested, Name) and requested.origin == "default")
    return Name(name, "default" if is_default else "asked")


@cache
def _warn_of_unknown_origin() -> None:
    _log.warning(
        "A model that was already loaded keeps experts_implementation=%r, which may have been asked for. "
        "To switch it, call hub_kernels.enable(model), or call hub_kernels.enable() before loading it.",
        default_experts(),
    )
