"""Blocks that scale a token by its score before its experts, as in Llama 4, whose stock code runs all of them.

The block still calls its experts' module, with the chosen ids as one more argument. So PEFT's wrappers, and
accelerate's placement of the weights, take effect as before.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import experts_name
from ..block_probes import small_copy, stock_class, values, verdict
from ..forwards import stock_forward
from ..lora.handover import with_terms
from ..packed.tensor import is_readable, stack_for_kernel
from ..plans import Forward, Plan, note_stock_call, plan_of
from .parts import HOOKED, NOT_PLAIN, PROBE_INNER, PROBE_TOKENS, PROBE_WIDTH, formula, has_hooks, run_gated


def is_experts(module: nn.Module) -> bool:
    """With weights [E, H, 2I] and [E, I, H], and a `forward` that takes no routes."""
    kind = stock_class(module)
    if kind is None or stock_forward(kind).__code__.co_argcount != 2 or "act_fn" not in module._modules:
        return False
    return module._parameters.keys() == {"gate_up_proj", "down_proj"}


def plan_block(block: Any, kind: type) -> Plan | None:
    router, experts = block.router, _layers(block.experts)[-1]
    if experts_name.is_experts(experts):
        return None
    if not is_experts(experts):
        return Plan("moe", reason="its experts are quantised, or of an unknown kind")
    if not all(map(is_readable, experts.parameters())):
        return Plan("moe", reason=NOT_PLAIN)
    if any(stock_class(part) is not type(part) for part in (router, experts)):
        return Plan("moe", reason=HOOKED)
    if reason := verdict(kind, [block, router, experts], partial(_probe, block)):
        return Plan("moe", reason=reason)
    return Plan("moe", _run_block, owner=kind, covers=("experts",))


def run_experts(experts: Any, stock: Forward, hidden_states: Tensor, expert_ids: Tensor | None = None) -> Any:
    """With ids [rows, 1], each row goes through its own expert."""
    if expert_ids is None:
        return stock(experts, hidden_states)
    up, down = stack_for_kernel(experts.gate_up_proj, True), stack_for_kernel(experts.down_proj, True)
    ones = torch.ones_like(expert_ids, dtype=torch.float32)
    return run_gated(hidden_states, *with_terms(experts, up, down), expert_ids, ones, experts.act_fn)


def _layers(experts: Any) -> list[Any]:
    """PEFT's wrappers, which pass any argument on, and then the experts."""
    inner = experts._modules.get("base_layer")
    return [experts] if inner is None else [experts, *_layers(inner)]


def _run_block(block: Any, stock: Forward, hidden_states: Tensor) -> Any:
    layers = _layers(block.experts)
    experts = layers[-1]
    if has_hooks(block.router) or any(map(has_hooks, layers)) or plan_of(experts) is None:
        note_stock_call(block, HOOKED)
        return stock(block, hidden_states)
    if not all(map(is_readable, experts._parameters.values())):
        note_stock_call(block, NOT_PLAIN)
        return stock(block, hidden_states)
    return _routed(block, layers[0], hidden_states)


def _routed(block: Any, experts: Forward, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    hidden, router = hidden_states.reshape(-1, hidden_states.shape[-1]), block.router
    scores, logits = router(hidden)
    weights, index = scores.topk(router.top_k)  # All other scores are 0.
    routed = experts((hidden[:, None] * weights[..., None]).flatten(0, 1), expert_ids=index.reshape(-1, 1))
    return block.shared_expert(hidden).add_(routed.unflatten(0, index.shape).sum(1)), logits


def _probe(block: Any, stock: Forward) -> tuple[Tensor, Tensor]:
    count, real = block.router.out_features, _layers(block.experts)[-1]
    up, down = values(count, PROBE_WIDTH, 2 * PROBE_INNER), values(count, PROBE_INNER, PROBE_WIDTH)
    act_fn = real.act_fn.forward
    experts = small_copy(real, gate_up_proj=up, down_proj=down, act_fn=act_fn, hidden_size=PROBE_WIDTH)
    router = small_copy(block.router, weight=values(count, PROBE_WIDTH, scale=0.3), bias=values(count))
    small = small_copy(block, experts=experts.forward, router=router, shared_expert=torch.sin, hidden_dim=PROBE_WIDTH)

    def ours(rows: Tensor, expert_ids: Tensor) -> Tensor:
        return formula(rows, up.mT, down.mT, expert_ids, torch.ones_like(expert_ids), act_fn)

    hidden = torch.stack([values(PROBE_TOKENS, PROBE_WIDTH, scale=scale) for scale in (1, 20)])
    return torch.cat(stock(small, hidden), 1), torch.cat(_routed(small, ours, hidden), 1)
