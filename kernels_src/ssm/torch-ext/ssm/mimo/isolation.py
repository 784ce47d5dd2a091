"""Keeps a packed sequence's faults, its NaNs and infinities, from the other sequences: mimo/faults.h in plain PyTorch.

The scan parts sequences by factors of zero, which stop no fault. So it gets inputs and gradients without faults, and
what a fault would have reached then becomes NaN.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._runtime import is_exporting
from .operands import Recurrence, Scanned

_PER_TOKEN = ("x", "z", "b", "c", "log_decay", "now", "later", "omega", "dt")
_PER_HEAD = ("b_bias", "c_bias", "w_x", "w_z", "w_o", "skip", "norm_w")
_CARRIED = ("start", "first")


def isolated(scan: Callable[[Recurrence], Scanned], terms: Recurrence, restarts: Tensor, end: Tensor) -> Scanned:
    """Scans packed terms, whose rows have `end` [B] tokens in use."""
    _, length, heads, _ = terms.x.shape
    tokens = torch.arange(length, device=end.device)[:, None]
    unused = tokens >= end[:, None, None]
    begins = (restarts[..., None] * tokens).cummax(1).values

    # Each of these is [B, T, H]. The link's value means nothing: its gradient takes NaN to the terms that it sums.
    lasting = alone = unused.new_zeros(1, length, heads)
    fields: dict[str, Any] = dict(zip(Recurrence._fields, terms, strict=True))
    link: Any = sum(_total(fields[name], 1) for name in _PER_HEAD if fields[name] is not None)
    for name in _PER_TOKEN:
        if (tensor := fields[name]) is None:
            continue
        size = tensor if tensor.dim() == 3 else _largest(tensor, -1)
        sound = size < math.inf if name == "log_decay" else ~size.isnan() if name == "omega" else size.isfinite()
        if name == "log_decay":  # It is zero at unused tokens, and must go on parting the sequences.
            fields[name] = torch.where(sound, tensor, -math.inf)
        else:
            fields[name] = torch.where(_aligned(sound & ~_aligned(unused, sound), tensor), tensor, 0)
        faulty, link = _by_head(~_aligned(sound, tensor), heads), link + _by_head(tensor, heads)
        if name in ("z", "c"):
            alone = alone | faulty
        else:  # The next token is the first to read what `later` has written.
            lasting = lasting | (faulty.roll(1, 1) & (tokens > begins) if name == "later" else faulty)
    lasting, link = lasting & ~unused, torch.where(unused, 0, link)
    for name in _CARRIED:
        if (tensor := fields[name]) is not None:
            sound = _largest(tensor, 2).isfinite()
            fields[name] = torch.where(_aligned(sound, tensor), tensor, 0)
            lasting = lasting | (~sound[:, None] & (tokens == 0))
            link = link + torch.where(tokens == 0, _total(tensor, 2)[:, None], 0)

    results = [result for result in scan(Recurrence(**fields)) if result is not None]
    seal = _Seal if torch.compiler.is_compiling() else _SealWithTangents  # Dynamo refuses a node with a jvp
    y, *state = results if is_exporting() else seal.apply(link, begins, *results)  # Export drops a node's gradients.
    reached = torch.where(lasting, tokens, -1).cummax(1).values >= begins
    y = torch.where(unused[..., None], 0, _spoiled(y, reached | (alone & ~unused)))
    return Scanned(y, *[_spoiled(part, reached[:, -1]) for part in state])


def _largest(tensor: Tensor, axis: int) -> Tensor:
    """The largest magnitude over the axes from this one on. It keeps any fault, and is quicker than `isfinite`."""
    return tensor.abs().amax(list(range(axis % tensor.dim(), tensor.dim())))


def _total(tensor: Tensor, kept: int) -> Tensor:
    """The sum over all but the first `kept` axes, which for flags is whether any is set."""
    rows = tensor[..., None].flatten(kept)
    return rows.any(-1) if tensor.dtype == torch.bool else rows.sum(-1)


def _by_head(tensor: Tensor, heads: int) -> Tensor:
    """The total of what each head reads: [B, T, H, ...] or [B, T, R, G, N] -> [B, T, H]."""
    if tensor.dim() < 5:
        return _total(tensor, 3)
    return _total(tensor.transpose(2, 3), 3)[..., None].expand(-1, -1, -1, heads // tensor.shape[3]).flatten(2)


def _aligned(flags: Tensor, tensor: Tensor) -> Tensor:
    return flags.reshape(*flags.shape, *[1] * (tensor.dim() - flags.dim()))


def _spoiled(tensor: Tensor, flags: Tensor) -> Tensor:
    """As a product, it makes the derivatives there NaN too."""
    return tensor * _aligned(torch.where(flags, math.nan, 1.0).to(tensor.dtype), tensor)


class _Seal(torch.autograd.Function):
    """Copies the scan's results. A sequence whose gradient has a fault gets zeros for it, and NaN through the link."""

    generate_vmap_rule = True

    @staticmethod
    def forward(link: Tensor, begins: Tensor, *results: Tensor) -> tuple[Tensor, ...]:
        return tuple(result.clone() for result in results)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: object) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor, *grad_state: Tensor) -> tuple[Tensor | None, ...]:
        faulty = ~_largest(grad_y, 3).isfinite()
        is_last = torch.arange(grad_y.shape[1], device=grad_y.device)[:, None] == grad_y.shape[1] - 1
        for grad in grad_state:
            faulty = faulty | (~_largest(grad, 2).isfinite()[:, None] & is_last)
        begins, counts = ctx.saved_tensors[0].expand(faulty.shape), faulty.int()
        spoiled = torch.zeros_like(counts).scatter_add(1, begins, counts).gather(1, begins) > 0
        rest = [torch.where(_aligned(spoiled[:, -1], grad), 0, grad) for grad in grad_state]
        return torch.where(spoiled, math.nan, 0.0), None, torch.where(spoiled[..., None], 0, grad_y), *rest


class _SealWithTangents(_Seal):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: object) -> None:
        ctx.save_for_backward(inputs[1])
        ctx.save_for_forward(inputs[1])

    @staticmethod
    def jvp(ctx: Any, link: Tensor, begins: None, *tangents: Tensor) -> tuple[Tensor, ...]:
        return tangents
