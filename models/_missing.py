"""Initialises our layers inside any transformers model whose checkpoint lacks their parameters.

`from_pretrained` builds a model on the meta device, and gives what it could not load empty memory. It then initialises
only the kinds of module that it knows.
"""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from hub_kernels.integrations import transformers_error
from hub_kernels.integrations._hooks import wrap

_kinds: set[type] = set()
_loading = ContextVar("loading", default=False)


def reset_if_missing(module: nn.Module) -> None:
    """For a constructor: `from_pretrained` is to call this module's `reset_parameters`, unless it loads all of it."""
    if next(module.parameters()).is_meta and "transformers.modeling_utils" in sys.modules and not transformers_error():
        _kinds.add(type(module))
        _install()


@torch.no_grad()
def start_at(tensor: Tensor, values: Tensor | float) -> None:
    """For `reset_parameters`. A running `from_pretrained` keeps what it has loaded."""
    if not (_loading.get() and _is_loaded(tensor)):
        tensor.copy_(values) if isinstance(values, Tensor) else tensor.fill_(values)


def _is_loaded(tensor: Tensor) -> bool:
    return getattr(tensor, "_is_hf_initialized", False)


@cache
def _install() -> None:
    wrap(sys.modules["transformers.modeling_utils"].PreTrainedModel, "_initialize_missing_keys", _initialise)


def _initialise(original: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    """The model's own `_init_weights` comes last, so that it can choose another start."""
    token = _loading.set(True)
    try:
        for module in (one for one in model.modules() if type(one) in _kinds):
            own = chain(module.parameters(recurse=False), module.buffers(recurse=False))
            if not all(tensor.is_meta or _is_loaded(tensor) for tensor in own):
                module.reset_parameters()
        original(model, *args, **kwargs)
    finally:
        _loading.reset(token)
