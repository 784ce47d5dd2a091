"""The adapter for the modules of transformers' experts interface."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from ...ops.moe import moe_experts
from ..compat import default_experts
from ..experts_name import OURS, is_experts, is_quantised, name_of
from ..forwards import stock_forward
from ..lora.handover import with_terms
from ..packed.tensor import is_readable, stack_for_kernel
from ..plans import Forward, Plan, note_stock_call
from .gates import GateReader, gate_of, gate_reader

STOCK_DEFAULT = default_experts()
_QUANTISED = "its weights are quantised"


def recognise(module: nn.Module) -> Plan | None:
    if not is_experts(module):
        return None
    if is_quantised(module):
        return Plan("moe", reason=_QUANTISED)
    if (owner := decorated_class(type(module))) is None:
        return Plan("moe", reason="its forward has been replaced")
    return Plan("moe", partial(_by_name, gate_reader(module)), owner=owner, covers=("act_fn",))


def decorated_class(kind: type) -> type | None:
    """The class whose `forward` looks the name up. A subclass's may do more."""
    bases = (base for base in kind.__mro__ if "forward" in vars(base))
    return next((base for base in bases if getattr(stock_forward(base), "__globals__", None) is vars(moe)), None)


def _by_name(read_gate: GateReader, experts: Any, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    if name_of(experts) != OURS:
        return stock(experts, *args, **kwargs)
    return experts_forward(experts, *args, read_gate=read_gate, **kwargs)


def experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, *, read_gate: GateReader = gate_of
) -> Tensor:
    """[T, H], [T, k], [T, k] -> [T, H], in the dtype of `hidden_states`."""
    # Read on each call, and only once: PEFT computes a new tensor at each access, and parallel wrappers swap them.
    up_proj, down_proj = experts.gate_up_proj if experts.has_gate else experts.up_proj, experts.down_proj
    if not (is_readable(up_proj) and is_readable(down_proj)):
        note_stock_call(experts, _QUANTISED)
        out: Tensor = moe.ALL_EXPERTS_FUNCTIONS[STOCK_DEFAULT](experts, hidden_states, top_k_index, top_k_weights)
        return out

    hidden = hidden_states
    if hidden.dtype != up_proj.dtype and not torch.is_autocast_enabled(hidden.device.type):
        hidden = hidden.to(up_proj.dtype)  # as stock does, for norms that are kept in float32
    run = _run_with_norm if experts.__dict__.get("has_post_expert_norm") else _run
    out = run(experts, read_gate, hidden, up_proj, down_proj, top_k_index, top_k_weights)
    return out if out.dtype == hidden_states.dtype else out.to(hidden_states.dtype)


def _run(
    experts: Any,
    read_gate: GateReader,
    hidden: Tensor,
    up_proj: Tensor,
    down_proj: Tensor,
    index: Tensor,
    weights: Tensor,
) -> Tensor:
    up_bias = down_bias = None
    if experts.has_bias:
        up_bias = (experts.gate_up_proj_bias if experts.has_gate else experts.up_proj_bias).to(up_proj.dtype)
        down_bias = experts.down_proj_bias.to(down_proj.dtype)
    activation, interleaved = read_gate(experts)
    is_transposed = experts.is_transposed
    return moe_experts(
        hidden,
        *with_terms(experts, stack_for_kernel(up_proj, is_transposed), stack_for_kernel(down_proj, is_transposed)),
        index,
        weights,
        activation=activation,
        gated=experts.has_gate,
        interleaved=interleaved,
        up_bias=up_bias,
        down_bias=down_bias,
    )


def _run_with_norm(
    experts: Any,
    read_gate: GateReader,
    hidden: Tensor,
    up_proj: Tensor,
    down_proj: Tensor,
    index: Tensor,
    weights: Tensor,
) -> Tensor:
    """The norm comes before the weighted sum, so each choice goes through the op as a token of its own."""
    tokens, top_k = index.shape
    ids = index.reshape(-1, 1)
    ones = torch.ones_like(ids, dtype=torch.float32)
    rows = _run(experts, read_gate, hidden.repeat_interleave(top_k, dim=0), up_proj, down_proj, ids, ones)
    local = (index >= 0) & (index < up_proj.shape[0])
    normed: Tensor = experts._apply_post_expert_norm(rows, torch.where(local, index, 0).flatten())
    return (normed.view(tokens, top_k, hidden.shape[1]) * torch.where(local, weights, 0)[..., None]).sum(1)
