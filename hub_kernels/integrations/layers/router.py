"""The adapter for routers that return their logits, the weights of their choices and the ids, in any order."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.overrides import TorchFunctionMode

from ...plain import is_plain_module
from .. import probes
from ..calls import KERNEL_FLOATS, ODD_ARGUMENTS, REFUSALS, UNSKIPPABLE, in_order, native_for
from ..plans import Forward, Plan, note_stock_call
from ..switch import apart

_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda logits: F.softplus(logits).sqrt(),
}
_MOST_EXPERTS, _MOST_CHOICES, _MOST_GROUPS = 2048, 32, 32  # those of `route`
_TOKENS = 128


class _Dtypes(NamedTuple):
    product: torch.dtype
    is_autocast: bool  # whether autocast stays on for the product
    logits: torch.dtype
    weights: torch.dtype


class _Router(NamedTuple):
    settings: probes.Settings
    arguments: tuple[str, ...]  # a second one is the bias of the choice
    linear: str  # the name of the child that has the weight, if one has
    logit_bias: str  # the name of a tensor, if there is one
    choice_bias: str
    options: dict[str, Any]  # for `route`
    order: tuple[int, ...]  # for each result, its place among the logits, the weights and the ids
    flattens: bool  # whether it takes a batch of sequences too
    skipped: tuple[probes.Activation, ...]  # one, if a child makes the scores
    dtypes: dict[tuple[Any, ...], _Dtypes | None]  # by those of x, of autocast and of the tensors; filled when called


def recognise(module: nn.Module) -> Plan | None:
    home: Any = module._modules.get(_linear_in(module), module)
    weight = home._parameters.get("weight")
    fits = weight is not None and weight.ndim == 2 and len(weight) <= _MOST_EXPERTS and len(module._modules) <= 1
    if fits and probes.is_replaceable(module) and (router := _probe(module)):
        return Plan("rowwise", partial(_run, router), covers=tuple(module._modules))
    return probes.left_stock(module, "Router$|Top[Kk]Gating$|MoE.*Gate$")


def _linear_in(module: nn.Module) -> str:
    return next(
        (name for name, child in module.named_children() if type(child) is nn.Linear and child.bias is None), ""
    )


def _run(router: _Router, module: Any, stock: Forward, /, *args: Any, **kwargs: Any) -> Any:
    given = in_order(router.arguments, args, kwargs) if kwargs else args
    if (package := native_for(module, given[0] if len(given) == len(router.arguments) else None)) is None:
        return stock(module, *args, **kwargs)
    if not router.settings.items() <= vars(module).items() or module._kernel_slot.stale:
        probes.note_change(module)
        return stock(module, *args, **kwargs)
    home: Any = module._modules.get(router.linear) if router.linear else module
    if router.linear and not (is_plain_module(home, nn.Linear) and home.bias is None):
        note_stock_call(module, "its projection has hooks, or has changed")
        return stock(module, *args, **kwargs)
    x, weight, bias = given[0], home.weight, getattr(module, router.logit_bias) if router.logit_bias else None
    choice_bias = getattr(module, router.choice_bias) if router.choice_bias else given[1] if len(given) > 1 else None
    dtypes = _dtypes_for(router, module, x, weight, bias, choice_bias)
    if dtypes is None or (router.skipped and not router.skipped[0].is_skippable(module)):
        note_stock_call(module, ODD_ARGUMENTS if dtypes is None else UNSKIPPABLE)
        return stock(module, *args, **kwargs)

    if x.ndim != 2:
        x = x.reshape(-1, weight.shape[1])
    if dtypes.is_autocast or not torch.is_autocast_enabled(x.device.type):
        logits = _product(x, weight, bias, dtypes.product)
    else:
        with torch.autocast(x.device.type, enabled=False):
            logits = _product(x, weight, bias, dtypes.product)
    if logits.dtype is not dtypes.logits:
        logits = logits.to(dtypes.logits)
    try:
        ids, weights = package.route(logits, **router.options, bias=choice_bias, dtype=dtypes.weights)
    except REFUSALS:
        note_stock_call(module, ODD_ARGUMENTS)
        return stock(module, *args, **kwargs)
    results = logits, weights, ids
    return tuple([results[place] for place in router.order])


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if x.dtype is dtype and weight.dtype is dtype and (bias is None or bias.dtype is dtype):
        return F.linear(x, weight, bias)
    return F.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


def _dtypes_for(router: _Router, module: nn.Module, x: Tensor, *tensors: Any) -> _Dtypes | None:
    if x.ndim != 2 and not (router.flattens and x.ndim):
        return None
    device = x.device.type
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    kinds = [one.dtype if type(one) in (nn.Parameter, Tensor) else type(one) for one in tensors]
    key: tuple[Any, ...] = x.dtype, autocast, *kinds
    if key not in router.dtypes:
        router.dtypes[key] = apart(partial(_probe_dtypes, router, module, *key))
    return router.dtypes[key]


class _Products(TorchFunctionMode):
    """Notes how each linear product is called."""

    def __init__(self) -> None:
        self.calls: list[tuple[torch.dtype, bool]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear:
            self.calls.append((args[0].dtype, torch.is_autocast_enabled("cpu")))
        return function(*args, **kwargs or {})


def _stock(module: Any, tensors: dict[str, Tensor], x: Tensor, *others: Tensor) -> Any:
    members = {one.name: partial(one.forward, getattr(module, one.name)) for one in probes.activations_of(module)}
    if linear := _linear_in(module):
        members[linear] = probes.stand_in(getattr(module, linear), {"weight": tensors["weight"]})
    twin = probes.stand_in(module, {**members, **tensors})
    twin.__class__ = type_before_parametrizations(module)  # During a call, PEFT makes the weight a property.
    try:
        return probes.call(twin, x, *others)
    except ValueError:  # it unpacks the shape of a batch
        return probes.call(twin, x[None], *others)


def _shape_of_weight(module: Any) -> Any:
    return module._modules.get(_linear_in(module), module).weight.shape


def _probe_dtypes(router: _Router, module: Any, x: torch.dtype, autocast: Any, *dtypes: Any) -> _Dtypes | None:
    names = "weight", router.logit_bias, router.choice_bias or "".join(router.arguments[1:])
    if any(dtype not in (KERNEL_FLOATS if name else [type(None)]) for name, dtype in zip(names, dtypes, strict=True)):
        return None
    experts, width = _shape_of_weight(module)
    shapes = (experts, width), (experts,), (experts,)
    tensors = {
        name: torch.zeros(shape, dtype=dtype) for name, shape, dtype in zip(names, shapes, dtypes, strict=True) if name
    }
    inputs = [torch.zeros(1, width, dtype=x), *(tensors.pop(name) for name in router.arguments[1:])]
    try:
        with nullcontext() if autocast is None else torch.autocast("cpu", autocast), _Products() as products:
            results = _stock(module, tensors, *inputs)
        ((product, is_autocast),) = products.calls
    except Exception:
        return None
    logits, weights = (results[router.order.index(place)].dtype for place in (0, 1))
    return _Dtypes(product, is_autocast, logits, weights)


@probes.once_for_each_kind
def _probe(module: Any) -> _Router | None:
    arguments, settings = tuple(probes.parameters_of(module)), probes.settings_of(module)
    (experts, width), linear, skipped = _shape_of_weight(module), _linear_in(module), probes.activations_of(module)
    vectors = [name for name in probes.tensors_of(module) if name != "weight"]
    if (module._modules and not (linear or skipped)) or len(arguments) > 2:
        return None
    # Scores plus these are often negative, which shows what a left-out expert is given.
    tensors = {name: 0.2 * probes.random(experts) - 0.7 for name in [*vectors, *arguments[1:]]}
    tensors["weight"] = 1.5 * probes.random(experts, width) / math.sqrt(width)
    x, others = probes.random(_TOKENS, width), [tensors[name] for name in arguments[1:]]
    # A few tokens have tiny scores, which shows an epsilon in their sum.
    tensors["weight"][:, 0] = 1
    x = x.index_put((torch.arange(4), torch.tensor(0)), x.new_tensor(-12)).requires_grad_()
    results = _stock(module, tensors, x, *others)
    if type(results) is not tuple or len(results) != 3 or x._version:
        return None

    product, ids = F.linear(x, tensors["weight"]), next(one for one in results if one.dtype == torch.int64)
    logit_bias, logits = next(
        (name, one)
        for name in ["", *vectors]
        for one in results
        if one.requires_grad and probes.agrees(one, product + tensors.get(name, 0), [x])
    )
    (weights,) = (one for one in results if one is not logits and one is not ids)
    order = tuple(0 if one is logits else 1 if one is weights else 2 for one in results)
    choice_bias, *unexplained = [name for name in tensors if name not in ("weight", logit_bias)] or [""]
    options = _find_options(settings, logits, tensors.get(choice_bias), ids, weights, x)
    if options is None or unexplained:
        return None
    try:
        batched = _stock(module, tensors, x.view(2, -1, width), *others)
        flattens = all(torch.allclose(*pair) and pair[0].ndim == 2 for pair in zip(batched, results, strict=True))
    except (RuntimeError, ValueError):
        flattens = False
    choice_bias = "" if others else choice_bias
    return _Router(settings, arguments, linear, logit_bias, choice_bias, options, order, flattens, skipped, {})


def _find_options(
    settings: probes.Settings, logits: Tensor, bias: Tensor | None, ids: Tensor, weights: Tensor, x: Tensor
) -> dict[str, Any] | None:
    top_k, scales = ids.shape[1], [1.0, *map(float, probes.numbers_in(settings, (int, float)))]
    for score, normalize in itertools.product(_SCORES, (True, False)) if top_k <= _MOST_CHOICES else ():
        scores = _SCORES[score](logits)
        chosen = scores.gather(1, ids)
        chosen = chosen / chosen.sum(1, keepdim=True) if normalize else chosen
        scale = next((one for one in scales if probes.is_close(weights, one * chosen)), None)
        # A single choice's weight is a constant, whose gradient is only rounding.
        if scale is None or not ((normalize and top_k == 1) or probes.agrees(weights, scale * chosen, [x])):
            continue
        ranks = scores if bias is None else scores + bias
        best, groupings = ranks.gather(1, ids).sort(descending=True).values, _groupings(settings, ranks.shape[1], top_k)
        fitting = [one for one in groupings if torch.equal(best, _among_best_groups(ranks, **one).topk(top_k).values)]
        if len(fitting) == 1:  # a generous choice of groups may change no token of the probe
            return {"top_k": top_k, "score": score, "normalize": normalize, "scale": scale, **fitting[0]}
    return None


def _groupings(settings: probes.Settings, experts: int, top_k: int) -> Iterator[dict[str, int]]:
    counts = [one for one in probes.numbers_in(settings, int) if 0 < one <= _MOST_GROUPS]
    for groups, top_groups, group_top in itertools.product(counts, counts, (2, 1)):
        size, rest = divmod(experts, groups)
        # Judged by their best experts, so many groups always hold all the best.
        is_idle = top_groups >= groups or (group_top == 1 and top_groups >= top_k)
        if not rest and not is_idle and size >= group_top and size * top_groups >= top_k:
            yield {"groups": groups, "top_groups": top_groups, "group_top": group_top}
    yield {}


def _among_best_groups(ranks: Tensor, groups: int = 1, top_groups: int = 1, group_top: int = 1) -> Tensor:
    grouped = ranks.unflatten(1, (groups, -1))
    merits = grouped.topk(group_top).values.sum(2, keepdim=True)
    return grouped.where(merits >= merits.topk(top_groups, 1).values[:, -1:], -math.inf).flatten(1)
