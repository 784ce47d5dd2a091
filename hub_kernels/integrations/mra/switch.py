"""Turns the fused attention on and off.

MRA has no attention interface, so its classes get hooks. A module follows `enable()` and `disable()`, unless it holds
a choice of its own from `enable(model)` or `disable(model)`.
"""

import logging
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.mra import modeling_mra
from transformers.models.mra.modeling_mra import MraModel, MraSelfAttention

from .._choice import Choice, wrap_forward
from .._hooks import alive, wrap
from .forward import attention_forward
from .heads import HEADS, head_forward
from .masks import MARKS, marked_positions, sequences_of

_log = logging.getLogger(__name__)
_for_all_models = False
_skipped_stock_kernel = False


def enable(model: nn.Module | None) -> None:
    _switch(model, fused=True)


def disable(model: nn.Module | None) -> None:
    if _switch(model, fused=False) and _skipped_stock_kernel and modeling_mra.mra_cuda_kernel is None:
        _log.warning(
            "An MRA model was built while hub_kernels was enabled, so transformers has not loaded its own kernel, and "
            "its attention now returns zeros. Call transformers.models.mra.modeling_mra.load_cuda_kernels()."
        )


def skip_stock_kernel() -> None:
    """Stands in for transformers' `load_cuda_kernels`, which fetches remote code."""
    global _skipped_stock_kernel
    _skipped_stock_kernel = True


def _switch(model: nn.Module | None, *, fused: bool) -> bool:
    """Returns whether any module has changed sides."""
    global _for_all_models
    modules = _hooked(alive(nn.Module) if model is None else model.modules())
    if modules or (fused and model is None):
        _install()
    changed = any(_is_fused(module) != fused for module in modules)
    if model is None:
        _for_all_models = fused
    for module in modules:
        module._attention_choice = None if model is None else Choice(fused)
    return changed


def _hooked(modules: Iterable[nn.Module]) -> list[Any]:
    return [module for module in modules if isinstance(module, (MraModel, MraSelfAttention))]


def _is_fused(module: Any) -> bool:
    choice = module._attention_choice
    return _for_all_models if choice is None else choice.ours


@cache
def _install() -> None:
    """The hooks stay, and change no model's behaviour while nothing is enabled."""
    wrap(modeling_mra, "load_cuda_kernels", _load_stock_kernel)
    for kind, hook in ((MraSelfAttention, _attend), (MraModel, _encode)):
        kind._attention_choice = None  # type: ignore[union-attr]
        wrap_forward(kind, hook)
    for head in HEADS:
        wrap_forward(head, _predict)


def _load_stock_kernel(original: Callable[[], None]) -> None:
    if _for_all_models:
        skip_stock_kernel()
    else:
        original()


def _attend(
    original: Callable[..., Any], layer: Any, hidden_states: Tensor, attention_mask: Tensor | None = None
) -> Any:
    return (attention_forward if _is_fused(layer) else original)(layer, hidden_states, attention_mask)


def _predict(original: Callable[..., Any], head: Any, *args: Any, **kwargs: Any) -> Any:
    return head_forward(original, head, args, kwargs) if _is_fused(head.mra) else original(head, *args, **kwargs)


def _encode(
    original: Callable[..., Any],
    model: Any,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    token_type_ids: Tensor | None = None,
    position_ids: Tensor | None = None,
    inputs_embeds: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    inputs = inputs_embeds if input_ids is None else input_ids
    fused = [_is_fused(layer.attention.self) for layer in model.encoder.layer]
    if inputs is not None and any(fused):
        if input_ids is not None and input_ids.is_cpu:  # the warning reads the ids, for which a GPU would have to stop
            model.warn_if_padding_and_no_attention_mask(input_ids, attention_mask)
        if not MARKS.isdisjoint(kwargs):
            position_ids = marked_positions(kwargs, attention_mask, position_ids, inputs)
        if position_ids is not None and token_type_ids is None:  # the model's own are shorter than a packed row may be
            token_type_ids = inputs.new_zeros(inputs.shape[:2], dtype=torch.long)
        attention_mask = _for_layers(sequences_of(attention_mask, position_ids, inputs), all(fused))
    return original(model, input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds, *args, **kwargs)


def _for_layers(numbers: Tensor, all_fused: bool) -> Tensor:
    """`MraModel` hands a mask of four axes to its layers as it is. From another it may make its own, and wait."""
    if all_fused:
        return numbers.contiguous()[:, None, None]
    if numbers.dtype != torch.bool:
        raise ValueError(
            "expected one sequence a row, since some layers run transformers' own attention, got packed sequences; "
            "pad them instead, or call hub_kernels.enable(model)"
        )
    return numbers.long()
