"""Rotary position embeddings. decoder.h says what the native ops compute."""

from typing import Any

import torch
from torch import Tensor

from ._runtime import Obstacle, check_floats, checked_once, differentiable, native_op, runs_natively
from .norms import check_numbers, normalized, obstacle_among, readable, rms_norm

_PAIRINGS = ("split", "adjacent", "adjacent_to_split")  # as in rope_ops.h
_SPLIT, _ADJACENT = 0, 1
_ALIGN, _MOST_NORMED_FEATURES = 16, 256  # as in decoder.h

Layout = tuple[int, int, int]  # the pairing's number, rotary_dim and head_axis


def rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    pairing: str = "split",
    rotary_dim: int | None = None,
    head_axis: int = 1,
    eps: float | None = None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor | None]:
    """Turns each pair of features `(a, b)` of q and k into `(a * cos - b * sin, b * cos + a * sin)`, in one launch.

    Args:
        q, k: [batch, heads, tokens, head_dim]. Their numbers of heads may differ, and `k` may be None.
        cos, sin: [batch or 1, tokens, n], in any dtype. With n = rotary_dim / 2 there is an entry for each pair, and
            with n = rotary_dim for each turned feature of the result, as most transformers models have it.
        pairing: "split" pairs feature i with i + rotary_dim / 2, and "adjacent" pairs 2i with 2i + 1.
            "adjacent_to_split" reads adjacent pairs and writes split ones, as DeepSeek does.
        rotary_dim: how many of a head's first features are turned. By default, all.
        head_axis: 2 if q and k are [batch, tokens, heads, head_dim].
        eps: if given, each head first goes through `rms_norm`, with `q_weight` or `k_weight` and `weight_offset`.

    Returns:
        Tensors like q and k. The kernels lay them out as [batch, tokens, heads, head_dim] in memory.
    """
    obstacle, layout, is_mixed, fuses_norm = _check(
        q, k, cos, sin, q_weight, k_weight, pairing, rotary_dim, head_axis, eps, weight_offset
    )
    if not runs_natively("rope", obstacle):
        return reference(q, k, cos, sin, q_weight, k_weight, *layout, eps, weight_offset)
    if is_mixed:
        cos, sin, q_weight, k_weight = (readable(one, q) for one in (cos, sin, q_weight, k_weight))
    if fuses_norm:
        return _normed(q, k, cos, sin, q_weight, k_weight, *layout, eps, weight_offset)
    if eps is not None:
        q = rms_norm(q, q_weight, eps, weight_offset=weight_offset)
        k = None if k is None else rms_norm(k, k_weight, eps, weight_offset=weight_offset)
    return _turned(q, k, cos, sin, *layout, False)


@checked_once
def _check(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    pairing: str,
    rotary_dim: int | None,
    head_axis: int,
    eps: float | None,
    weight_offset: float,
) -> tuple[Obstacle, Layout, bool, bool]:
    """The obstacle, the layout, whether the dtypes differ, and whether the kernel takes the norm too."""
    if pairing not in _PAIRINGS or not isinstance(head_axis, int) or head_axis not in (1, 2):
        raise ValueError(
            f"expected a pairing among {_PAIRINGS} and a head_axis of 1 or 2, got {pairing!r} and {head_axis!r}"
        )
    axes = ("heads", "tokens") if head_axis == 1 else ("tokens", "heads")
    check_floats("q", q, ("batch", *axes, "head_dim"))
    batch, tokens, width = q.shape[0], q.shape[3 - head_axis], q.shape[3]
    if k is not None:
        check_floats("k", k, (batch, *(tokens if axis == "tokens" else axis for axis in axes), width), q)
    turned = width if rotary_dim is None else rotary_dim
    if (rotary_dim is not None and not isinstance(rotary_dim, int)) or turned % 2 or not 0 < turned <= width:
        raise ValueError(f"expected an even rotary_dim from 2 to the head's {width} features, got {turned!r}")
    check_floats("cos", cos, ("batch or 1", tokens, "n"), q)
    if (cos.shape[0] != 1 and cos.shape[0] != batch) or (cos.shape[2] != turned and cos.shape[2] != turned // 2):
        raise ValueError(
            f"expected cos of shape [{batch} or 1, {tokens}, {turned} or {turned // 2}], got {list(cos.shape)}; "
            "give rotary_dim if only a part of each head is turned"
        )
    check_floats("sin", sin, cos.shape, q)
    for name, one, like in (("k", k, q), ("sin", sin, cos)):
        if one is not None and one.dtype != like.dtype:
            raise TypeError(f"expected {name} in {like.dtype}, got {one.dtype}; cast it")
    for name, weight, heads in (("q_weight", q_weight, q), ("k_weight", k_weight, k)):
        if weight is not None:
            check_floats(name, weight, (width,), q)
            if eps is None or heads is None:
                raise ValueError(f"expected eps and {name[0]} with {name}, got None")
    check_numbers(0.0 if eps is None else eps, weight_offset)

    obstacle = obstacle_among(q, k, cos, sin, q_weight, k_weight)
    if obstacle is None and width % 2:
        obstacle = f"the kernels take heads of an even size, got {width}"
    is_mixed = any(one is not None and one.dtype not in (q.dtype, torch.float32) for one in (cos, q_weight, k_weight))
    fuses_norm = eps is not None and width % _ALIGN == turned % _ALIGN == 0 and width <= _MOST_NORMED_FEATURES
    return obstacle, (_PAIRINGS.index(pairing), turned, head_axis), is_mixed, fuses_norm


def _pairs(x: Tensor, split: bool, turned: int) -> tuple[Tensor, Tensor]:
    return (x[..., : turned // 2], x[..., turned // 2 : turned]) if split else (x[..., 0:turned:2], x[..., 1:turned:2])


def _joined(a: Tensor, b: Tensor, split: bool) -> Tensor:
    return torch.cat([a, b], -1) if split else torch.stack([a, b], -1).reshape(*a.shape[:-1], 2 * a.shape[-1])


def _turn(x: Tensor, cos: Tensor, sin: Tensor, layout: Layout, transposed: bool = False) -> Tensor:
    """In fp32 or float64. The transposed map takes a result's gradient to that of x."""
    (pairing, turned, head_axis), dtype = layout, torch.promote_types(x.dtype, torch.float32)
    split_input, split_output = pairing == _SPLIT, pairing != _ADJACENT
    x, cos, sin = x.to(dtype), cos.to(dtype).unsqueeze(head_axis), sin.to(dtype).unsqueeze(head_axis)
    (cos_a, cos_b), (sin_a, sin_b) = (
        _pairs(table, split_output, turned) if table.shape[-1] == turned else (table, table) for table in (cos, sin)
    )
    if transposed:
        sin_a, sin_b, split_input, split_output = -sin_b, -sin_a, split_output, split_input
    a, b = _pairs(x, split_input, turned)
    out = _joined(a * cos_a - b * sin_a, b * cos_b + a * sin_b, split_output)
    return out if turned == x.shape[-1] else torch.cat([out, x[..., turned:]], -1)


def reference(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor | None]:
    """The rest is the layout, eps and the weights' offset."""

    def turn(x: Tensor, weight: Tensor | None) -> Tensor:
        return _turn(x if rest[3] is None else normalized(x, weight, *rest[3:]), cos, sin, rest[:3]).to(x.dtype)

    return turn(q, q_weight), None if k is None else turn(k, k_weight)


def _table_grads(sides: list[tuple[Any, Any]], table: Tensor, layout: Layout) -> list[Tensor]:
    """Those of cos and sin, from the unturned heads and their results' gradients. Few models learn them."""
    pairing, turned, head_axis = layout
    terms = []
    for x, grad in sides:
        a, b = _pairs(x.float(), pairing == _SPLIT, turned)
        grad_a, grad_b = _pairs(grad.float(), pairing != _ADJACENT, turned)
        terms.append([term.sum(head_axis) for term in (grad_a * a, grad_b * b, -grad_a * b, grad_b * a)])
    sums = [torch.stack(column).sum(0) for column in zip(*terms, strict=True)]
    both = [
        _joined(a, b, pairing != _ADJACENT) if table.shape[-1] == turned else a + b for a, b in (sums[:2], sums[2:])
    ]
    return [one.sum_to_size(table.shape).to(table.dtype) for one in both]


def _result(heads: Tensor | None, head_axis: int) -> Any:
    if heads is None or head_axis == 2:
        return None if heads is None else heads.new_empty(heads.shape)
    _, count, tokens, width = heads.shape
    return heads.new_empty_strided(heads.shape, (tokens * count * width, width, count * width, 1))


@native_op
def _rope(q: Tensor, k: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor | None]:
    return _result(q, rest[-2]), _result(k, rest[-2])


@native_op
def _norm_rope(q: Tensor, k: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor | None]:
    return _result(q, rest[-3]), _result(k, rest[-3])


@native_op
def _norm_rope_backward(grad_q: Tensor, grad_k: Tensor | None, *rest: Any) -> tuple[Tensor | None, ...]:
    weights = [weight.new_empty(weight.shape) if weight is not None and rest[-1] else None for weight in rest[4:6]]
    return _result(grad_q, rest[-4]), _result(grad_k, rest[-4]), *weights


class _Turn(torch.autograd.Function):
    """Saves q and k only for tables that need a gradient."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, *rest: Any) -> tuple[Any, ...]:
        ctx.learns, ctx.layout = cos.requires_grad or sin.requires_grad, rest[:3]
        ctx.save_for_backward(cos, sin, *((q, k) if ctx.learns else ()))
        return _rope(q, k, cos, sin, *rest)

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor | None) -> tuple[Tensor | None, ...]:
        cos, sin, *heads = ctx.saved_tensors
        grads = _rope(grad_q, grad_k, cos, sin, *ctx.layout, True)
        return *grads, *_learned(ctx, heads, (grad_q, grad_k), cos), None, None, None, None

    @staticmethod
    def plain_backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        cos, sin, *heads = ctx.saved_tensors
        grads = [None if grad is None else _turn(grad, cos, sin, ctx.layout, True) for grad in given]
        return *grads, *_learned(ctx, heads, given, cos), None, None, None, None


class _NormAndTurn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Any, ...]:
        ctx.save_for_backward(*arguments[:6])
        ctx.learns, ctx.layout = arguments[2].requires_grad or arguments[3].requires_grad, arguments[6:9]
        ctx.norm = arguments[9:]
        return _norm_rope(*arguments)

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Tensor | None, ...]:
        saved, want_weights = ctx.saved_tensors, ctx.needs_input_grad[4] or ctx.needs_input_grad[5]
        grads = _norm_rope_backward(*given, *saved, *ctx.layout, *ctx.norm, want_weights)
        sides = zip(saved[:2], saved[4:], strict=True) if ctx.learns else ()
        heads = [None if x is None else normalized(x, weight, *ctx.norm) for x, weight in sides]
        return *grads[:2], *_learned(ctx, heads, given, saved[2]), *grads[2:], None, None, None, None, None

    @staticmethod
    def replay(ctx: Any, *saved: Any) -> tuple[Tensor, Tensor | None]:
        return reference(*saved, *ctx.layout, *ctx.norm)


def _learned(ctx: Any, heads: list[Any], grads: tuple[Any, ...], cos: Tensor) -> Any:
    if not ctx.learns:
        return None, None
    return _table_grads([side for side in zip(heads, grads, strict=True) if side[0] is not None], cos, ctx.layout)


_turned = differentiable("rope", _Turn, _rope)
_normed = differentiable("rope", _NormAndTurn, _norm_rope)
