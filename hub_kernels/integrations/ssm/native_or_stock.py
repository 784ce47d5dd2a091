"""Chooses between our code and stock's for one call of a recurrent layer."""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from ...packing import MARKS
from ..calls import lack_of_build, obstacle_for
from ..packing.adapter import BOUNDARIES, boundaries_for
from ..plans import Forward, note_stock_call


def run_layer(kernels: tuple[str, ...], ours: Forward, layer: Any, stock: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """The `run` of a layer whose arguments are the hidden states, the cache and the mask.

    Stock code would mix packed sequences, so without the kernels those take our ops' references.
    """
    hidden: Tensor = args[0] if args else kwargs.get("hidden_states")  # type: ignore[assignment]
    reason = "" if is_compiling() else obstacle_for(hidden)
    for kernel in kernels:
        reason = reason or lack_of_build(kernel, hidden.device)
    if not reason:
        return ours(layer, *args, **kwargs)
    mask = args[2] if len(args) > 2 else kwargs.get("attention_mask")
    if isinstance(hidden, Tensor) and boundaries_for(hidden, mask, kwargs) is not None:
        return ours(layer, *args, **kwargs)
    note_stock_call(layer, reason)
    return stock(layer, *args, **{name: one for name, one in kwargs.items() if name not in (BOUNDARIES, *MARKS)})
