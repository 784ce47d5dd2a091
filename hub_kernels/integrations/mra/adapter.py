"""Recognises the layers of an MRA model. MRA has no attention interface, and its stock code is no oracle on a CPU."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.mra import modeling_mra
from transformers.models.mra.modeling_mra import MraModel, MraSelfAttention

from .._hooks import wrap
from ..plans import Forward, Plan, plan_of
from ..switch import is_on_everywhere
from .forward import attention_forward, mask_for_layers
from .heads import HEADS, head_forward
from .masks import MARKS, marked_positions, sequences_of

_log = logging.getLogger(__name__)
_skipped_stock_kernel = False


def recognise(module: nn.Module) -> Plan | None:
    if isinstance(module, MraSelfAttention):
        return Plan("mra", _attend, owner=MraSelfAttention, covers=("dropout",), on_disable=_warn_of_no_kernel)
    if isinstance(module, MraModel):
        return Plan("mra", _encode, owner=MraModel)
    return next((Plan("mra", _predict, owner=head) for head in HEADS if isinstance(module, head)), None)


def skip_stock_kernel() -> None:
    """Stands in for transformers' `load_cuda_kernels`, which fetches remote code."""
    global _skipped_stock_kernel
    _skipped_stock_kernel = True


def _load_stock_kernel(original: Callable[[], None]) -> None:
    if is_on_everywhere("mra"):
        skip_stock_kernel()
    else:
        original()


wrap(modeling_mra, "load_cuda_kernels", _load_stock_kernel)


def _warn_of_no_kernel() -> None:
    if _skipped_stock_kernel and modeling_mra.mra_cuda_kernel is None:
        _log.warning(
            "An MRA model was built while hub_kernels was enabled, so transformers has not loaded its own kernel, and "
            "its attention now returns zeros. Call transformers.models.mra.modeling_mra.load_cuda_kernels()."
        )


def _attend(layer: Any, stock: Forward, hidden_states: Tensor, attention_mask: Tensor | None = None) -> Any:
    return attention_forward(layer, hidden_states, attention_mask)


def _predict(head: Any, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    return stock(head, *args, **kwargs) if plan_of(head.mra) is None else head_forward(stock, head, args, kwargs)


def _encode(
    model: Any,
    stock: Forward,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    token_type_ids: Tensor | None = None,
    position_ids: Tensor | None = None,
    inputs_embeds: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    inputs = inputs_embeds if input_ids is None else input_ids
    fused = [plan_of(layer.attention.self) is not None for layer in model.encoder.layer]
    if inputs is not None and any(fused):
        if input_ids is not None and input_ids.is_cpu:  # the warning reads the ids, for which a GPU would have to stop
            model.warn_if_padding_and_no_attention_mask(input_ids, attention_mask)
        if not MARKS.isdisjoint(kwargs):
            position_ids = marked_positions(kwargs, attention_mask, position_ids, inputs)
        if position_ids is not None and token_type_ids is None:  # the model's own are shorter than a packed row may be
            token_type_ids = inputs.new_zeros(inputs.shape[:2], dtype=torch.long)
        attention_mask = _for_layers(sequences_of(attention_mask, position_ids, inputs), all(fused))
    return stock(model, input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds, *args, **kwargs)


def _for_layers(numbers: Tensor, all_fused: bool) -> Tensor:
    """`MraModel` hands a mask of four axes to its layers as it is. From another it may make its own, and wait."""
    if all_fused:
        return mask_for_layers(numbers)
    if numbers.dtype != torch.bool:
        raise ValueError(
            "expected one sequence a row, since some layers run transformers' own attention, got packed sequences; "
            "pad them instead, or call hub_kernels.enable(model)"
        )
    return numbers.long()
