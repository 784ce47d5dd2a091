"""Blocks with a module for each of the experts' two products, and a router that sorts its routes, as in JetMoE."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.moe import Weight
from ...plain import is_hooked, is_plain_module, is_plain_tensor
from ..block_probes import small_copy, stock_class, values, verdict
from ..lora.terms import adds_transposed, innermost, term_of
from ..plans import Forward, Plan, note_stock_call
from .parts import HOOKED, NOT_PLAIN, PROBE_INNER, PROBE_TOKENS, PROBE_WIDTH, formula, has_hooks, run_gated


def plan_block(block: Any, kind: type) -> Plan:
    router, up, down = block.router, innermost(block.input_linear), innermost(block.output_linear)
    if type(up) is not type(down) or any(stock_class(part) is not type(part) for part in (router, up)):
        return Plan("moe", reason=HOOKED)
    if not (is_plain_tensor(up.weight) and is_plain_tensor(down.weight)):
        return Plan("moe", reason=NOT_PLAIN)
    if reason := verdict(kind, [block, router, up, down], partial(_probe, block)):
        return Plan("moe", reason=reason)
    flips = {
        type(one): adds_transposed(one) for one in (block.input_linear, block.output_linear) if one not in (up, down)
    }
    if reason := next((one for one in flips.values() if isinstance(one, str)), ""):
        return Plan("moe", reason=reason)
    run = partial(_run, type(up), flips)
    return Plan("moe", run, owner=kind, covers=("input_linear", "output_linear", "activation"))


def _run(product: type, flips: dict[type, Any], block: Any, stock: Forward, layer_input: Tensor) -> Any:
    up, down = (_weight(one, product, flips, layer_input.device) for one in (block.input_linear, block.output_linear))
    if isinstance(up, str) or isinstance(down, str) or has_hooks(block.router):
        note_stock_call(block, next(one for one in (up, down, HOOKED) if isinstance(one, str)))
        return stock(block, layer_input)
    return _routed(block, run_gated, up, down, layer_input)


def _weight(module: Any, product: type, flips: dict[type, Any], device: torch.device) -> Any:
    """A product's weight, with the term of PEFT's wrapper if it has one; or why stock code has to run."""
    inner = module.base_layer if type(module) in flips and not is_hooked(module) else module
    if not is_plain_module(inner, product):
        return f"{HOOKED}, or {NOT_PLAIN}"
    if inner is module:
        return module.weight
    term = term_of(module, flips[type(module)], device)
    return term if isinstance(term, str) else Weight(inner.weight, *term)


def _routed(block: Any, experts: Forward, up: Any, down: Any, layer_input: Tensor) -> Tensor:
    hidden, router = layer_input.flatten(0, -2), block.router
    order, _, sorted_weights, _, logits = router(hidden)
    index = logits.topk(router.top_k).indices
    weights = torch.zeros_like(sorted_weights).scatter(0, order, sorted_weights).view(index.shape)
    routed = experts(hidden, up, down, index, weights, block.activation)
    out: Tensor = routed.view(layer_input.shape) + block.bias
    return out


def _probe(block: Any, stock: Forward) -> tuple[Tensor, Tensor]:
    count, up, down = block.router.num_experts, innermost(block.input_linear), innermost(block.output_linear)
    parts = {
        "router": small_copy(block.router, layer=partial(F.linear, weight=values(count, PROBE_WIDTH))),
        "input_linear": small_copy(up, weight=values(count, 2 * PROBE_INNER, PROBE_WIDTH)),
        "output_linear": small_copy(down, weight=values(count, PROBE_WIDTH, PROBE_INNER)),
    }
    activation, bias = block.activation.forward, values(PROBE_WIDTH)
    small = small_copy(block, **parts, activation=activation, bias=bias, input_size=PROBE_WIDTH)
    hidden = torch.stack([values(PROBE_TOKENS, PROBE_WIDTH, scale=scale) for scale in (1, 20)])
    return stock(small, hidden), _routed(small, formula, small.input_linear.weight, small.output_linear.weight, hidden)
