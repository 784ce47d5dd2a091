"""Brings a weight into the form that the kernels read: cast, padded and aligned."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import native
from ._runtime.formats import is_packed
from .kept import PLAIN_TENSORS, kept_copy
from .padding import Padding


class _Form(NamedTuple):
    dtype: torch.dtype
    padding: Padding | None


def is_misaligned(weight: Any) -> bool:
    """Whether `weights_of` in operands.h would copy it. A broadcast weight is left to it: a copy would be larger."""
    if type(weight) not in PLAIN_TENSORS:
        return False
    offset: Any = weight.storage_offset()
    if weight.is_contiguous():  # Its widths are the padding's concern.
        return bool(offset % native.WIDTH_STEP)
    experts, rows, columns = weight.stride()
    if (rows == 1 or columns == 1) and not (experts | rows * columns | offset) % native.WIDTH_STEP:
        return False
    return experts * rows * columns != 0


def prepared(weight: Any, dtype: torch.dtype, padding: Padding | None = None) -> Any:
    """The weight in this dtype and with this padding. A copy that is kept for later calls is aligned too."""
    if is_packed(weight):
        return weight
    form = _Form(dtype, padding)
    if torch.compiler.is_dynamo_compiling():
        return _converted(weight, form)
    fits = weight.dtype == dtype and padding is None
    if fits and not is_misaligned(weight):
        return weight
    copy = kept_copy(weight, form, _aligned_copy, fits)
    if copy is None:
        return _converted(weight, form)
    return _Copied.apply(weight, copy, padding) if weight.requires_grad and torch.is_grad_enabled() else copy


def _converted(weight: Tensor, form: _Form) -> Tensor:
    weight = weight.to(form.dtype)
    return weight if form.padding is None else form.padding.pad(weight)


def _aligned_copy(weight: Tensor, form: _Form) -> Tensor:
    copy = _converted(weight, form)
    return copy.clone(memory_format=torch.contiguous_format) if copy is weight or is_misaligned(copy) else copy


class _Copied(torch.autograd.Function):
    """Sends the gradient of a kept copy to its weight. Autograd casts it."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, copy: Tensor, padding: Padding | None) -> Tensor:
        ctx.shape, ctx.padding = weight.shape, padding
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad if ctx.padding is None else ctx.padding.crop(grad, ctx.shape), None, None
