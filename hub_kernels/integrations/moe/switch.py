"""Turns the "hub_kernels" experts implementation on and off.

An experts module looks up the name in its config on every call, so switching means changing that name. All that is
needed to switch back is kept in the name itself, which follows a config through copies and is never saved with it.
"""

import logging
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, Self, TypeVar

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations.moe import ExpertsInterface
from transformers.quantizers.base import HfQuantizer

from ...plain import is_plain_tensor
from .._hooks import alive, wrap
from .forward import STOCK_DEFAULT, experts_forward

NAME = "hub_kernels"

_log = logging.getLogger(__name__)
_T = TypeVar("_T")
_for_all_models = False
_defaults: dict[str, str] = {}


class _Switched(str):
    """Our name, where `enable` put it in place of another."""

    previous: str | None

    def __new__(cls, previous: str | None) -> Self:
        name = super().__new__(cls, NAME)
        name.previous = previous
        return name

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled model must load where this package is absent.
        return str, (self.previous or "eager",)


def enable(model: nn.Module | None) -> None:
    global _for_all_models
    _install()
    if model is not None:
        _switch_on(switchable_configs(model.modules()))
        return
    _for_all_models = True
    configs = switchable_configs(alive(nn.Module))
    _switch_on(filter(_has_default, configs))
    if STOCK_DEFAULT != "auto" and any(config._experts_implementation == STOCK_DEFAULT for config in configs):
        _log.warning(
            "A model that is already loaded keeps experts_implementation=%r, which may have been asked for. "
            "To switch it, call hub_kernels.enable(model), or call hub_kernels.enable() before loading it.",
            STOCK_DEFAULT,
        )


def disable(model: nn.Module | None) -> None:
    global _for_all_models
    if model is None:
        _for_all_models = False
        _switch_back(alive(PreTrainedConfig))
        return
    configs: list[Any] = [module.config for module in model.modules() if _is_experts(module)]
    _switch_back(configs)
    for config in configs:
        if config._experts_implementation == NAME:  # asked for by name
            config._experts_implementation_internal = STOCK_DEFAULT


# These two write the internal attribute, because the public one also overwrites the choices of sub-configs.
def _switch_on(configs: Iterable[Any]) -> None:
    for config in configs:
        if config._experts_implementation != NAME:
            config._experts_implementation_internal = _Switched(config._experts_implementation)


def _switch_back(configs: Iterable[Any]) -> None:
    for config in configs:
        name = vars(config).get("_experts_implementation_internal")
        if isinstance(name, _Switched):
            config._experts_implementation_internal = name.previous


def _as_default(name: str) -> str:
    """An equal string that is another object, by which a default is later told from the same name asked for."""
    return _defaults.setdefault(name, name.encode().decode())


def _has_default(config: Any) -> bool:
    name = config._experts_implementation
    return name is None or name is _defaults.get(name)


def _is_experts(module: nn.Module) -> bool:
    """Whether the module's class has the decorator `use_experts_implementation`."""
    return {"config", "has_gate", "is_transposed"} <= vars(module).keys()


def _is_quantised(experts: nn.Module) -> bool:
    # A DTensor is a wrapper too, but the experts are called with its local part.
    return not all(is_plain_tensor(getattr(weight, "_local_tensor", weight)) for weight in experts.parameters())


def switchable_configs(modules: Iterable[nn.Module]) -> list[Any]:
    """The configs that the experts among these modules read, except those that quantised experts read too."""
    experts = [module for module in modules if _is_experts(module)]
    quantised = {id(module.config) for module in experts if _is_quantised(module)}
    return list({id(module.config): module.config for module in experts if id(module.config) not in quantised}.values())


@cache
def _install() -> None:
    """Register the name and the hooks. They stay, and change no model's behaviour while nothing is enabled."""
    ExpertsInterface.register(NAME, experts_forward)
    wrap(PreTrainedModel, "get_correct_experts_implementation", _note_default)
    wrap(PreTrainedModel, "post_init", _switch_new_model)
    wrap(HfQuantizer, "postprocess_model", _release_quantised)
    wrap(ExpertsInterface, "get_interface", _look_up)
    # The hooks come too late for these. Where the default is "grouped_mm" it can't be told from a choice.
    for config in alive(PreTrainedConfig):
        if vars(config).get("_experts_implementation_internal") == "auto":
            config._experts_implementation_internal = _as_default("auto")


def _note_default(original: Callable[..., str], model: PreTrainedModel, requested_experts: str | None) -> str:
    name = original(model, requested_experts)
    return _as_default(name) if requested_experts is None else name


def _switch_new_model(original: Callable[..., None], model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    if _for_all_models:
        _switch_on(filter(_has_default, switchable_configs(model.modules())))


def _release_quantised(original: Callable[..., _T], quantizer: HfQuantizer, model: nn.Module, **kwargs: Any) -> _T:
    """Experts are quantised after the model is made. They get the stock name back, which `generate` acts on."""
    ours = {id(config) for config in switchable_configs(model.modules())}
    configs = (vars(module).get("config") for module in model.modules())
    _switch_back(config for config in configs if isinstance(config, PreTrainedConfig) and id(config) not in ours)
    return original(quantizer, model, **kwargs)


def _look_up(original: Callable[..., _T], registry: ExpertsInterface, experts_implementation: Any, default: Any) -> _T:
    """Experts with a registry of their own, which lacks our name, go on with the one that it replaced."""
    name = experts_implementation
    if isinstance(name, _Switched):
        name = NAME if NAME in registry else name.previous
    return original(registry, name, default)
