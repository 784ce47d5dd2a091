"""The ops of a decoder beside the plain PyTorch that transformers runs in their place, for rowwise_cpu.py."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hub_kernels import ops


class Model(NamedTuple):
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    experts: int
    classes: int


MODELS = {"small": Model(576, 9, 3, 64, 1536, 32, 49152), "large": Model(4096, 32, 8, 128, 14336, 256, 151936)}
MOST_LOSS_TOKENS = 64  # keeps the run short


class Case(NamedTuple):
    name: str
    stock: Callable[..., Any]
    ours: Callable[..., Any]
    inputs: list[Tensor]


def norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def added_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = residual + x
    return norm(total, weight), total


def rope(*sides: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    cos, sin, half = cos.unsqueeze(1), sin.unsqueeze(1), cos.shape[-1] // 2
    return tuple(x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin for x in sides)


def softmax_weights(logits: Tensor) -> Tensor:
    chosen = logits.softmax(-1, dtype=torch.float32).topk(8).values
    return (chosen / chosen.sum(-1, keepdim=True)).to(logits.dtype)


def grouped_weights(logits: Tensor, bias: Tensor) -> Tensor:
    scores = logits.sigmoid()
    ranks = (scores + bias).view(len(logits), 8, -1)
    worths = ranks.topk(2).values.sum(-1)
    kept = torch.zeros_like(worths).scatter_(1, worths.topk(4, sorted=False).indices, 1).bool()
    ids = ranks.masked_fill(~kept[..., None], 0).flatten(1).topk(8, sorted=False).indices
    chosen = scores.gather(1, ids)
    return chosen / (chosen.sum(-1, keepdim=True) + 1e-20) * 2.5


def decoder_cases(model: Model, tokens: int, dtype: torch.dtype) -> Iterator[Case]:
    def random(*shape: int) -> Tensor:
        return torch.randn(shape).to(dtype)

    x, weight = random(1, tokens, model.width), random(model.width)
    yield Case("rms_norm", norm, ops.rms_norm, [x, weight])
    yield Case("add_rms_norm", added_norm, ops.add_rms_norm, [x, random(*x.shape), weight])

    heads = [random(1, tokens, count, model.head_dim).transpose(1, 2) for count in (model.heads, model.kv_heads)]
    cos, sin = random(2, 1, tokens, model.head_dim)
    yield Case("rope", partial(rope, cos=cos, sin=sin), partial(ops.rope, cos=cos, sin=sin), heads)
    yield Case(
        "rope, normed",
        lambda q, k, first, second: rope(norm(q, first), norm(k, second), cos=cos, sin=sin),
        lambda q, k, first, second: ops.rope(q, k, cos, sin, eps=1e-6, q_weight=first, k_weight=second),
        [*heads, *random(2, model.head_dim)],
    )

    halves = list(random(2, 1, tokens, model.mlp_width))
    yield Case("gated_activation", lambda gate, up: F.silu(gate) * up, ops.gated_activation, halves)

    scores, bias = [random(tokens, model.experts)], torch.randn(model.experts) / 10
    grouped = partial(ops.route, top_k=8, score="sigmoid", scale=2.5, bias=bias, groups=8, top_groups=4)
    yield Case("route", softmax_weights, lambda logits: ops.route(logits, 8)[1], scores)
    yield Case("route, grouped", partial(grouped_weights, bias=bias), lambda logits: grouped(logits)[1], scores)

    labels = torch.randint(model.classes, (min(tokens, MOST_LOSS_TOKENS),))
    yield Case(
        "cross_entropy",
        lambda logits: F.cross_entropy(logits.float(), labels),
        lambda logits: ops.cross_entropy(logits, labels),
        [random(len(labels), model.classes)],
    )
