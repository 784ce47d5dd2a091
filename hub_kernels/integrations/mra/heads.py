"""Runs a stock `MraFor*` head, which takes any keyword argument and drops those that it doesn't know."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.models.mra import modeling_mra

from .masks import MARKS, marked_positions, visible

HEADS = (
    modeling_mra.MraForMaskedLM,
    modeling_mra.MraForMultipleChoice,
    modeling_mra.MraForQuestionAnswering,
    modeling_mra.MraForSequenceClassification,
    modeling_mra.MraForTokenClassification,
)
_OURS = MARKS | {"labels"}
_BEFORE_LABELS = 5  # arguments


def head_forward(original: Callable[..., Any], head: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(args) <= _BEFORE_LABELS and _OURS.isdisjoint(kwargs):
        return original(head, *args, **kwargs)
    if len(args) > 1:
        args, kwargs = args[:1], _by_name(original, args[1:], kwargs)
    mask, labels, items = kwargs.get("attention_mask"), kwargs.get("labels"), kwargs.get("num_items_in_batch")
    if not MARKS.isdisjoint(kwargs):
        inputs = args[0] if args else kwargs.get("input_ids")
        inputs = kwargs["inputs_embeds"][..., 0] if inputs is None else inputs
        kwargs["position_ids"] = _positions(kwargs, inputs)
    if labels is None:
        return original(head, *args, **kwargs)

    if isinstance(head, modeling_mra.MraForTokenClassification) and mask is not None and mask.is_floating_point():
        kwargs["attention_mask"] = visible(mask)  # its loss counts the positions at which the mask is 1
    out = original(head, *args, **kwargs)
    if items is None:
        return out
    if isinstance(out, tuple):
        return (_share(out[0], labels, items), *out[1:])
    out.loss = _share(out.loss, labels, items)
    return out


def _by_name(original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """`args` are those after `input_ids`."""
    names = list(inspect.signature(original).parameters)[2:]
    return dict(**dict(zip(names[: len(args)], args, strict=True)), **kwargs)


def _positions(kwargs: dict[str, Any], ids: Tensor) -> Any:
    """Multiple choice has one more axis, which that head flattens in the same way."""
    mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
    if ids.dim() == 3:
        mask, positions = (None if x is None else x.flatten(0, -2) for x in (mask, positions))
    return marked_positions(kwargs, mask, positions, ids.flatten(0, -2))


def _share(mean: Tensor, labels: Tensor, items: Tensor | int) -> Tensor:
    """One batch's part of the mean over `items` labels. The Trainer counts them over a step, and adds up the parts."""
    count = (labels != -100).sum().to(mean.device)
    share = count / torch.as_tensor(items, device=mean.device).reshape(()).clamp(min=1)
    return torch.where(count > 0, mean, 0) * share  # the mean of no labels is NaN
