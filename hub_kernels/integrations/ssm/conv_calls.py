"""The adapter for any other layer that calls transformers' causal convolution, such as a Mamba-1 mixer.

The layer keeps its `forward`. The family's two functions are replaced, and act only inside a layer that is switched.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .. import probes
from ..calls import ODD_ARGUMENTS, REFUSALS, TRACED, lack_of_build, obstacle_for
from ..compat import undecorated
from ..delta.layouts import layout_of
from ..during import DuringCall
from ..forwards import stock_forward
from ..plans import Forward, Plan, note_stock_call
from .adapter import is_mixer
from .convolution import MOST_TAPS, activated_convolution
from .short_conv import is_short_conv
from .stand_ins import convolved, small_conv

_inside: DuringCall[Any] = DuringCall()  # the switched layer that is running
_replaced: set[Any] = set()


def recognise(module: nn.Module) -> Plan | None:
    convs = tuple(name for name, child in module._modules.items() if isinstance(child, nn.Conv1d))
    if not convs or is_mixer(module) or is_short_conv(module) or layout_of(module):
        return None
    kind: type = type(module)
    forward = inspect.unwrap(stock_forward(kind))
    home = forward.__globals__
    if not (
        _OURS.keys() <= home.keys() and any(name.startswith("causal_conv1d") for name in forward.__code__.co_names)
    ):
        return None
    functions = [home[name] for name in _OURS]
    if not _replaced.issuperset(functions):
        if not _match(*functions):
            return Plan("ssm", reason=f"its convolution has been patched, or {probes.NO_FORMULA}")
        home.update({name: _replace(home[name], ours) for name, ours in _OURS.items()})
    return Plan("ssm", _run, covers=convs, obstacle=_obstacle, method="convolution")


def _obstacle(layer: nn.Module) -> str:
    if any(one.forward.__func__ is not type(one).forward for one in vars(layer).get("_kernel_funcs", {}).values()):
        return "kernelize has given it another kernel"
    return ""


def _run(layer: Any, stock: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if is_compiling():
        note_stock_call(layer, TRACED, "ssm")
    elif not _obstacle(layer):
        return _inside.call(layer, stock, layer, *args, **kwargs)
    return stock(layer, *args, **kwargs)


def _convolve(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    *,
    _state: Tensor | None = None,
    **kwargs: Any,
) -> Tensor | str:
    """The result, or why stock code has to give it."""
    if reason := obstacle_for(hidden_states) or lack_of_build("ssm", hidden_states.device):
        return reason
    if dilation == 1 and kwargs.get("seq_idx") is None and weight.shape[-1] <= MOST_TAPS:
        with suppress(*REFUSALS):
            return activated_convolution(hidden_states, weight, bias, activation, state=_state).to(hidden_states.dtype)
    return ODD_ARGUMENTS


def _update(hidden_states: Tensor, conv_state: Tensor, *args: Any, **kwargs: Any) -> Tensor | str:
    return _convolve(hidden_states, *args, _state=conv_state, **kwargs)


_OURS: dict[str, Callable[..., Tensor | str]] = {"causal_conv1d_fn": _convolve, "causal_conv1d_update": _update}


def _replace(original: Any, ours: Callable[..., Tensor | str]) -> Any:
    """With the `kernels` package installed, the function is a module, whose class pickle finds by the global."""
    is_module = isinstance(original, nn.Module)
    stock = type(original).forward if is_module else original

    @wraps(stock)
    def switched(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (layer := _inside.get()) is None or (is_module and args[0] is not original):
            return stock(*args, **kwargs)
        if isinstance(result := ours(*args[is_module:], **kwargs), Tensor):
            return result
        note_stock_call(layer, result, "ssm")
        return stock(*args, **kwargs)

    if is_module:
        type(original).forward = switched
    _replaced.add(original if is_module else switched)
    return original if is_module else switched


@cache
def _match(*functions: Any) -> bool:
    """Whether they are transformers' own, and compute our formula. Without their decorators, they run on a CPU."""
    if not all(probes.is_stock_code(type(one).forward if isinstance(one, nn.Module) else one) for one in functions):
        return False
    whole, update = map(undecorated, functions)
    conv, x = small_conv(5, 4), probes.random(2, 7, 5)
    for activation in (None, "silu"):
        state, given = x.mT[..., 2:6].clone(), (conv.weight.squeeze(1), conv.bias, activation)
        got = torch.cat([whole(x.mT[..., :6], *given), update(x.mT[..., 6:], state, *given)], 2)
        if not (probes.is_close(got.mT, convolved(conv, x, activation)) and torch.equal(state, x.mT[..., 3:])):
            return False
    return True
