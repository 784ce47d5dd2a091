"""What the ops of a decoder compute, written for float64 operands and with none of the kernel's own code."""

import math

import torch
import torch.nn.functional as F

from ..loss_formula import cross_entropy  # noqa: F401

ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": torch.relu,
    "relu2": lambda x: torch.relu(x) ** 2,
    "identity": lambda x: x,
}
SCORES = {
    "softmax": lambda x: x.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda x: F.softplus(x.clamp(min=-700)).sqrt(),  # which keeps the slope at -inf finite
}


def rms_norm(x, weight=None, eps=1e-6, weight_offset=0, groups=1, gate=None, gate_activation="silu", gate_first=False):
    opening = 1 if gate is None else {"silu": F.silu, "sigmoid": torch.sigmoid}[gate_activation](gate)
    parts = (x * opening if gate_first else x).chunk(groups, -1)
    out = torch.cat([part / (part.square().mean(-1, keepdim=True) + eps).sqrt() for part in parts], -1)
    return out * (1 if weight is None else weight + weight_offset) * (1 if gate_first else opening)


def add_rms_norm(x, residual, scale=1.0, *, rounded_to, **norm):
    """The norm is that of the rounded sum."""
    total = residual + scale * x
    return rms_norm(total + (total.float().to(rounded_to) - total).detach(), **norm), total


def rope(q, k, cos, sin, pairing="split", rotary_dim=None, head_axis=1, q_weight=None, k_weight=None, **norm):
    """Each feature is `x * cos + partner * sin`, in the order of the result."""
    turned = rotary_dim or q.shape[-1]

    def spread(table):
        if table.shape[-1] < turned:
            table = table.repeat_interleave(2, -1) if pairing == "adjacent" else table.repeat(1, 1, 2)
        return table.unsqueeze(head_axis)

    def turn(heads, weight):
        heads = rms_norm(heads, weight, **norm) if norm else heads
        x, places = heads[..., :turned], torch.arange(turned, device=heads.device)
        if pairing == "adjacent_to_split":
            x = x[..., places.view(-1, 2).T.flatten()]
        partners = places ^ 1 if pairing == "adjacent" else places.roll(turned // 2)
        partner = x[..., partners] * (places - partners).sign()
        return torch.cat([x * spread(cos) + partner * spread(sin), heads[..., turned:]], -1)

    return turn(q, q_weight), None if k is None else turn(k, k_weight)


def gated_activation(gate, up=None, activation="silu"):
    gate, up = gate.chunk(2, -1) if up is None else (gate, up)
    if isinstance(activation, str):
        return ACTIVATIONS[activation](gate) * up
    limit, alpha, up_offset, clamp_output = activation
    first = F.silu(alpha * (gate if clamp_output else gate.clamp(max=limit))) / alpha
    return (first.clamp(max=limit) if clamp_output else first) * (up.clamp(-limit, limit) + up_offset)


def choose(ranks, top_k, groups=1, top_groups=1, group_top=2):
    """For one token. Python's sort is stable, so the lowest of equals comes first."""
    size = len(ranks) // groups
    worths = [math.fsum(sorted(ranks[first : first + size])[-group_top:]) for first in range(0, len(ranks), size)]
    kept = sorted(range(groups), key=lambda group: -worths[group])[:top_groups]
    return sorted((one for one in range(len(ranks)) if one // size in kept), key=lambda one: -ranks[one])[:top_k]


def route(logits, top_k, score="softmax", normalize=True, scale=1.0, bias=None, dtype=None, **grouping):
    scores = SCORES[score](logits)
    ranks = (scores if bias is None else scores + bias).tolist()
    ids = torch.tensor([choose(row, top_k, **grouping) for row in ranks], device=logits.device)
    weights = scores.take_along_dim(ids, -1)
    return ids, scale * (weights / weights.sum(-1, keepdim=True) if normalize else weights)
