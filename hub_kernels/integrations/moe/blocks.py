"""The adapter for MoE blocks outside transformers' experts interface. Each is known by its parts, and then probed."""

from torch import nn

from ..block_probes import stock_class
from ..plans import Plan
from . import scaled, sorted_routes

_SEPARATE = "its gate and up weights are separate tensors, and the kernel would need a copy that joins them"


def recognise(module: nn.Module) -> Plan | None:
    children, weights = module._modules.keys(), module._parameters.keys()
    if not (children or weights) or (kind := stock_class(module)) is None:
        return None
    if {"experts", "router", "shared_expert"} == children:
        return scaled.plan_block(module, kind)
    if scaled.is_experts(module):
        return Plan("", scaled.run_experts, owner=kind)
    if {"input_linear", "output_linear", "router", "activation"} == children:
        return sorted_routes.plan_block(module, kind)
    return Plan("moe", reason=_SEPARATE) if {"w1", "v1", "w2"} == weights else None
