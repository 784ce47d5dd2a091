"""The adapter for PEFT's `target_parameters` on experts, whose own code would form each adapted weight."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from .. import experts_name
from ..block_probes import stock_class
from ..forwards import is_bypassed, stock_forward
from ..moe import scaled
from ..moe.forward import decorated_class
from ..plans import Forward, Plan, note_stock_call
from . import layers
from .handover import DOWN, UP, Handover, under_way
from .sharded import own_part
from .terms import Term, adds_transposed, innermost, term_of

_NOT_ON_KERNEL = "its experts don't run on the kernel"


def recognise(module: Any) -> Plan | None:
    if not layers.is_a(module, "ParamWrapper"):
        return None
    experts, name = innermost(module), module.parameter_name
    is_named = experts_name.is_experts(experts)
    if not is_named and not scaled.is_experts(experts):
        return Plan("moe", reason="it adapts another layer than experts")
    up_name = "gate_up_proj" if not is_named or experts.has_gate else "up_proj"
    if name not in (up_name, "down_proj"):
        return Plan("moe", reason="it adapts another parameter than a stack of projections")
    if experts_name.is_quantised(experts):
        return Plan("moe", reason=_NOT_ON_KERNEL)
    if not _has_only_known_code(experts, is_named):
        return Plan("moe", reason="its experts have a forward of their own, which may read the weights")
    if isinstance(is_transposed := adds_transposed(module), str):
        return Plan("moe", reason=is_transposed)
    is_flipped = is_transposed != (experts.is_transposed if is_named else True)
    run = partial(_run, UP if name == up_name else DOWN, is_flipped, is_named)
    return Plan("moe", run, covers=layers.CHILDREN, needs_build=False)  # The experts' own plan asks for the build.


def _has_only_known_code(experts: nn.Module, is_named: bool) -> bool:
    owner = decorated_class(type(experts)) if is_named else stock_class(experts)
    return owner is not None and stock_forward(owner) is stock_forward(type(experts))


def _run(
    role: int, is_flipped: bool, is_named: bool, wrapper: Any, stock: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    experts, outer = innermost(wrapper), under_way.get()
    handover = outer if outer is not None and outer.experts is experts else Handover(experts)
    if not (experts_name.name_of(experts) == experts_name.OURS if is_named else "expert_ids" in kwargs):
        term: Term | str = _NOT_ON_KERNEL
    elif "adapter_names" in kwargs or not args or not isinstance(args[0], Tensor) or handover.terms[role] is not None:
        term = "it gets other arguments than the experts take, or shares its parameter with another wrapper"
    else:
        term = term_of(wrapper, is_flipped, args[0].device)
    if type(term) is Term and "forward" in experts.__dict__ and is_bypassed(experts):
        term = own_part(term, wrapper, experts)

    if type(term) is Term:
        base = wrapper._modules["base_layer"]
        handover.terms[role] = term
        try:
            out = base(*args, **kwargs) if handover is outer else under_way.call(handover, base, *args, **kwargs)
        finally:
            handover.terms[role] = None
        if handover.is_taken or handover is outer:
            return out
        term = _NOT_ON_KERNEL  # A hook has led the call elsewhere, and its result lacks the adapter.
    note_stock_call(wrapper, term)  # type: ignore[arg-type]
    return stock(wrapper, *args, **kwargs)
