"""Stands in for the functions by which transformers' attention layers apply RoPE.

Such a function is a global of its family's module, so its replacement acts only inside a layer that is switched.
"""

import inspect
import itertools
import threading
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .. import probes
from ..calls import ODD_ARGUMENTS, REFUSALS, native_for
from ..deferred import value_of
from ..plans import note_stock_call
from ..switch import apart
from .norm import Unnormed

_PAIRINGS = ("split", "adjacent", "adjacent_to_split")
_CONSTANTS = (type(None), bool, int, str)
_USUAL_WIDTH = 16


class _Inside(threading.local):
    attention: Any = None  # the switched layer that this thread is running
    spy: Callable[[list[Any]], Any] | None = None  # in a probe, it gets the heads in place of the function


inside = _Inside()


class _Form(NamedTuple):
    """How to give one kind of call to the op."""

    places: tuple[int, ...]  # those of cos, sin, q and maybe k among the arguments
    entries: int  # how many of a table's first entries count, or 0 for all
    options: dict[str, Any]
    dtype: torch.dtype
    kept: int  # how many features come before those that are turned


class Rope:
    """One stock function. With the `kernels` package installed it is a module, which has a class of its own."""

    def __init__(self, original: Any) -> None:
        self.names = _parameters(original)
        self.heads = self.names[: min(self.names.index("cos"), self.names.index("sin"))]
        self.forms: dict[tuple[Any, ...], _Form | None] = {}
        is_module = isinstance(original, nn.Module)
        stock = type(original).forward if is_module else original
        self.function = inspect.getclosurevars(stock).nonlocals.get("func", stock) if is_module else stock
        self.helpers = probes.helpers_of(self.function)
        self.stock: Callable[..., Any] = partial(stock, original) if is_module else stock

        @wraps(stock)
        def switched(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or inside.attention is None or (is_module and args[0] is not original):
                return stock(*args, **kwargs)
            return self._run(inside.attention, args[is_module:], kwargs)

        self.replacement = original if is_module else switched
        if is_module:  # pickle finds its class by the global
            type(original).forward = switched

    def is_known(self) -> bool:
        """Whether the op has its formula, on the usual arguments."""
        if any(home[name] is not helper for home, name, helper in self.helpers):
            self.forms, self.helpers = {}, probes.helpers_of(self.function)
        names = (*self.heads, "cos", "sin")
        heads = [(torch.float32, 4, _USUAL_WIDTH)] * len(self.heads)
        tables = ([(torch.float32, 3, entries)] * 2 for entries in (_USUAL_WIDTH, _USUAL_WIDTH // 2))
        return any(self._form((names, *heads, *pair)) for pair in tables)

    def _form(self, key: tuple[Any, ...]) -> _Form | None:
        if key not in self.forms:
            self.forms[key] = apart(partial(_probe, self, *key))
        return self.forms[key]

    def _run(self, attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = [*args, *kwargs.values()]
        if inside.spy is not None:
            return inside.spy(given[: len(self.heads)])
        plain = [one.x if type(one) is Unnormed else one for one in given]
        package = native_for(attention, plain[0] if plain else None)
        for home, name, helper in self.helpers:
            if home[name] is not helper:
                package = None
                probes.note_change(attention)
        if package is not None:
            kinds = [(one.dtype, one.ndim, one.shape[-1]) if type(one) is Tensor else _kind(one) for one in plain]
            if (form := self._form(((*self.names[: len(args)], *kwargs), *kinds))) is not None:
                try:
                    return _turned(package, form, *[given[place] for place in form.places])
                except REFUSALS:
                    pass
            note_stock_call(attention, f"RoPE: {ODD_ARGUMENTS}")
        return self.stock(*map(value_of, args), **{name: value_of(one) for name, one in kwargs.items()})


def rope_of(candidate: Any) -> Rope | None:
    """For a global that takes heads, cos and sin."""
    if not (isinstance(candidate, nn.Module) or inspect.isfunction(candidate)):
        return None
    if candidate not in _ropes:
        is_stock = probes.is_stock_code(type(candidate).forward if isinstance(candidate, nn.Module) else candidate)
        rope = Rope(candidate) if is_stock and {"cos", "sin"} <= set(_parameters(candidate)[1:]) else None
        _ropes[candidate] = _ropes[rope.replacement if rope else candidate] = rope
    return _ropes[candidate]


_ropes: dict[Any, Rope | None] = {}


def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters)


def _kind(argument: Any) -> Any:
    return argument if isinstance(argument, _CONSTANTS) else type(argument)


def _turned(package: Any, form: _Form, cos: Tensor, sin: Tensor, q: Any, k: Any = None) -> Any:
    if form.entries:
        cos, sin = cos[..., : form.entries], sin[..., : form.entries]
    if form.kept:
        return _turned_at_the_end(package, form, cos, sin, [value_of(one) for one in (q, k) if one is not None])
    if _is_fused(q, form) and (k is None or (_is_fused(k, form) and k.norm[3:5] == q.norm[3:5])):
        norm = {"eps": q.norm.eps, "weight_offset": q.norm.offset, "q_weight": q.weight}
        keys, norm["k_weight"] = (None, None) if k is None else (k.x, k.weight)
        pair = package.rope(q.x, keys, cos, sin, **form.options, **norm)
    else:
        q, k = value_of(q), value_of(k)
        if q.dtype is not form.dtype:
            q, k = q.to(form.dtype), k if k is None else k.to(form.dtype)
        pair = package.rope(q, k, cos, sin, **form.options)
    return pair[0] if k is None else pair


def _turned_at_the_end(package: Any, form: _Form, cos: Tensor, sin: Tensor, heads: list[Tensor]) -> Any:
    parts = [one.split([form.kept, one.shape[-1] - form.kept], -1) for one in heads]
    ends = _listed(_turned(package, form._replace(entries=0, kept=0), cos, sin, *(end for _, end in parts)))
    joined = tuple(torch.cat([start, end], -1) for (start, _), end in zip(parts, ends, strict=True))
    return joined if len(joined) > 1 else joined[0]


def _is_fused(heads: Any, form: _Form) -> bool:
    return type(heads) is Unnormed and heads.x.dtype is form.dtype and heads.is_pending()


def _probe(rope: Rope, names: tuple[str, ...], *kinds: Any) -> _Form | None:
    """There are as many heads as tokens, so that only the values tell the two axes apart."""
    if not probes.are_stock(rope.helpers):
        return None
    tensors = {name: kind for name, kind in zip(names, kinds, strict=True) if isinstance(kind, tuple)}
    roles = ["cos", "sin", *(name for name in rope.heads if name in tensors)]
    if [tensors.pop(name, (None, 0))[1] for name in roles] not in ([3, 3, 4], [3, 3, 4, 4]) or tensors:
        return None
    arguments = dict(zip(names, kinds, strict=True))
    values = {name: probes.random(2, *[3] * (arguments[name][1] - 2), arguments[name][2]) for name in roles}
    cos, sin, *heads = (one.requires_grad_() for one in values.values())
    try:
        results = _listed(rope.stock(**arguments | values))
        typed = _listed(rope.stock(**arguments | {name: one.to(arguments[name][0]) for name, one in values.items()}))
    except Exception:
        return None
    if len(results) != len(heads) or len({one.dtype for one in typed}) != 1:
        return None
    width = cos.shape[-1]
    tables = [(0, width), (0, 2 * width), (width // 2, width)]
    for is_last, (entries, turned), pairing, head_axis in itertools.product((0, 1), tables, _PAIRINGS, (1, 2)):
        used = [table[..., : entries or None].unsqueeze(head_axis) for table in (cos, sin)]
        kept = is_last * (heads[0].shape[-1] - turned)
        if turned % 2 == 0 and all(
            0 <= kept <= x.shape[-1] - turned
            and probes.agrees(got, _formula(x, used[0], used[1], pairing, turned, kept), [x, cos, sin])
            for got, x in zip(results, heads, strict=True)
        ):
            options = {"pairing": pairing, "rotary_dim": turned, "head_axis": head_axis}
            return _Form(tuple(map(names.index, roles)), entries, options, typed[0].dtype, kept)
    return None


def _listed(results: Any) -> list[Tensor]:
    return list(results) if isinstance(results, tuple) else [results]


def _formula(x: Tensor, cos: Tensor, sin: Tensor, pairing: str, turned: int, kept: int) -> Tensor:
    halves = torch.arange(turned).view(2, -1)
    neighbours = torch.arange(turned).view(-1, 2).T
    read, written = halves if pairing == "split" else neighbours, neighbours if pairing == "adjacent" else halves
    entries = written if cos.shape[-1] == turned else halves[[0, 0]]
    out, pairs, signs = x.clone(), x[..., kept + read], x.new_tensor([[-1], [1]])
    out[..., kept + written] = pairs * cos[..., entries] + pairs.flip(-2) * sin[..., entries] * signs
    return out
