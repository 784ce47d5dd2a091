"""Recognises Mamba-2 mixers. Each family has its own copy of the class, and no family is imported for this."""

import logging
from functools import cache
from typing import Any

from torch import nn

from ..block_probes import stock_class
from ..plans import Forward, Plan
from .forward import mixer_forward
from .probe import why_not

_log = logging.getLogger(__name__)
_PARTS = ("in_proj", "conv1d", "A_log", "dt_bias", "D", "out_proj", "n_groups", "head_dim", "ssm_state_size")


def is_mixer(module: nn.Module) -> bool:
    return "conv1d" in module._modules and all(hasattr(module, name) for name in _PARTS)


def recognise(module: nn.Module) -> Plan | None:
    if not is_mixer(module) or (kind := stock_class(module)) is None:
        return None
    if reason := why_not(module, kind):
        _warn(kind.__name__, reason)
        return Plan("ssm", reason=reason)
    return Plan("ssm", _mix, owner=kind, covers=("conv1d", "act"), restarts=True)


@cache
def _warn(layer: str, reason: str) -> None:
    _log.warning("%s keeps its stock code: %s. A later hub-kernels may support it.", layer, reason)


def _mix(mixer: Any, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    return mixer_forward(mixer, *args, **kwargs)
