"""Recognises a model that generates, and follows each of its calls of `generate`."""

import inspect
import math
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from transformers import GenerationMixin, PreTrainedModel, StoppingCriteriaList

from ...plain import is_hooked
from .._hooks import wrap
from ..compat import CACHE_KEYWORDS
from ..ended_rows import EndedRows
from ..plans import Forward, Plan, has_plan, note_stock_call
from .call import Call
from .graph import obstacle_to_graphs

_PREPARING = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")

_current: ContextVar[Call | None] = ContextVar("generate", default=None)


def recognise(module: Any) -> Plan | None:
    if not (isinstance(module, PreTrainedModel) and isinstance(module, GenerationMixin)):
        return None
    _install()
    return _PLAN


def _run(model: Any, stock: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if args or is_compiling() or (call := _current.get()) is None or call.model is not model:
        return stock(model, *args, **kwargs)
    return call.forward(stock, kwargs)


def _obstacle(model: Any) -> str:
    if model.config.is_encoder_decoder:
        return "it has an encoder"
    weight = next(model.parameters(), None)
    if weight is None:
        return "it has no weights"
    return "" if weight.is_cpu else obstacle_to_graphs(weight.device)


_PLAN = Plan("attention", _run, needs_build=False, obstacle=_obstacle, method="generate")


@cache
def _install() -> None:
    """The hooks stay, and do nothing for a model that is not switched."""
    wrap(GenerationMixin, "_sample", lambda *args, **kwargs: _decode(True, *args, **kwargs))
    wrap(GenerationMixin, "_beam_search", lambda *args, **kwargs: _decode(False, *args, **kwargs))


def _decode(is_sampling: bool, loop: Forward, model: Any, *args: Any, **kwargs: Any) -> Any:
    config, criteria = kwargs.get("generation_config"), kwargs.get("stopping_criteria")
    if len(args) != 1 or config is None or criteria is None or not isinstance(model, PreTrainedModel) or is_compiling():
        return loop(model, *args, **kwargs)
    model._update_kernel_slots()  # type: ignore[operator]
    if not has_plan(model, _PLAN):
        return loop(model, *args, **kwargs)

    given = next((kwargs[name] for name in CACHE_KEYWORDS if kwargs.get(name) is not None), None)
    keeps_cache = config.return_dict_in_generate or getattr(given, "_is_user_defined", False)
    is_direct = is_sampling and _is_direct(model, kwargs.get("streamer"))
    kwargs["stopping_criteria"] = watched = _Criteria(criteria)
    with ExitStack() as afterwards:
        pads = is_sampling and len(args[0]) > 1 and config._pad_token_tensor is not None
        if pads and keeps_cache and not kwargs.get("synced_gpus") and EndedRows.concern(given):
            watched.ended_rows = EndedRows(given, int(config._pad_token_tensor))
            afterwards.callback(watched.ended_rows.leave_with_cache)
        if _is_replayed(model, config, kwargs):
            calls_back = not (is_direct and all(map(_is_stock, (*criteria, *kwargs.get("logits_processor", ())))))
            remaining = (criteria.max_length or math.inf) - args[0].shape[1]
            call = Call(model, given, remaining, keeps_cache=keeps_cache, calls_back=calls_back)
            afterwards.callback(call.reclaim)
            afterwards.callback(_current.reset, _current.set(call))
            if is_direct and args[0].is_cuda and _has_embedding(model, config.pad_token_id):
                watched.run_ahead = call.run_ahead
        return loop(model, *args, **kwargs)


def _is_replayed(model: Any, config: Any, options: dict[str, Any]) -> bool:
    if _obstacle(model):
        return False
    if reason := _why_eager(config, options):
        note_stock_call(model, reason, "attention")
    return not reason


def _why_eager(config: Any, options: dict[str, Any]) -> str:
    if options.get("synced_gpus"):
        return "synced_gpus is set"
    if config.is_assistant:
        return "it assists another model"
    modes = [mode for mode in _get_current_function_mode_stack() if type(mode) is not DeviceContext]
    return "a mode of torch watches its ops" if modes or torch._C._len_torch_dispatch_stack() else ""


def _is_stock(one: Any) -> bool:
    """One of transformers' own, and not one that calls a function which it was given."""
    if not type(one).__module__.startswith("transformers."):
        return False
    return not any(inspect.isroutine(part) or isinstance(part, partial | nn.Module) for part in vars(one).values())


def _is_direct(model: Any, streamer: Any) -> bool:
    """Whether the next step is sure to get the tokens just chosen, with no code of the program's in between."""
    if is_hooked(model, backward=False) or not (streamer is None or _is_stock(streamer)):
        return False
    for name in _PREPARING:
        method = getattr(getattr(model, name), "__func__", None)
        if method is not getattr(GenerationMixin, name) and not getattr(method, "__module__", "").startswith(
            "hub_kernels."
        ):
            return False
    return True


def _has_embedding(model: Any, padding: int | None) -> bool:
    """Stock stops before it feeds the last tokens, so it may never notice if the padding has none."""
    return 0 <= (padding or 0) < getattr(model.config.get_text_config(), "vocab_size", 0)


class _Criteria(StoppingCriteriaList):
    """The loop asks them as soon as it has chosen the tokens, and then waits for the GPU."""

    def __init__(self, criteria: StoppingCriteriaList) -> None:
        super().__init__(criteria)
        self.run_ahead: Callable[[Tensor], None] = lambda tokens: None
        self.ended_rows: EndedRows | None = None
        self._criteria, self._are_stock = criteria, all(map(_is_stock, criteria))

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        if self._are_stock:
            self.run_ahead(input_ids[:, -1:])
        is_done = self._criteria(input_ids, scores, **kwargs)
        if not self._are_stock:
            self.run_ahead(input_ids[:, -1:])
        if self.ended_rows is not None:
            self.ended_rows.note(input_ids[:, -1], is_done)
        return is_done
