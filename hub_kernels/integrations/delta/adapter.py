"""Recognises the layers with a gated delta rule, KDA among them."""

from functools import partial

from torch import nn

from ..block_probes import stock_class
from ..plans import Plan
from ..ssm.native_or_stock import run_layer
from .forward import delta_forward
from .layouts import head_sizes, layout_of
from .probe import why_not

_MOST_HEAD_SIZE = 256


def recognise(module: nn.Module) -> Plan | None:
    if (layout := layout_of(module)) is None or (kind := stock_class(module)) is None:
        return None
    if reason := why_not(module, kind, layout):
        return Plan("delta", reason=reason)
    if max(head_sizes(module)) > _MOST_HEAD_SIZE:
        return Plan("delta", reason=f"the kernel takes head sizes of at most {_MOST_HEAD_SIZE}")
    run = partial(run_layer, ("delta", "ssm"), partial(delta_forward, layout=layout))
    return Plan("delta", run, owner=kind, covers=("conv1d", "act"), also_needs=("ssm",), restarts=True)
