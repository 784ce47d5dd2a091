"""Calls of `sink_attention`, and its definition in float64, which shares no code with the kernel's package."""

import math

import torch

from hub_kernels import ops
from hub_kernels.verification import Example, compare

CASES = {
    "causal": {},
    "no sinks": {"sinks": False},
    "window": {"window": 37},
    "window of one": {"window": 1},
    "window beyond the keys": {"window": 2**40},
    "ungrouped": {"key_heads": 4, "scale": 0.3},
    "one key head": {"key_heads": 1, "window": 128},
    "one query": {"queries": 1, "heads": 32},  # A sink's gradient is a sum of three terms, which may cancel.
    "one query in a window": {"queries": 1, "window": 5},
    "one query, masked": {"queries": 1, "masked": True},
    "one token": {"queries": 1, "keys": 1},
    "after a cache": {"queries": 70, "window": 130},
    "more queries than keys": {"keys": 45},
    "masked": {"masked": True},
    "masked, no sinks": {"masked": True, "window": 3, "sinks": False},
    "masked after a cache": {"masked": True, "queries": 33, "window": 64},
    "packed": {"bounds": [0, 1, 1, 140, 301, 310, 903, 903]},
    "packed in windows": {"bounds": [0, 200, 301, 602, 903], "window": 20, "max_seqlen": 301},
    "packed and masked": {"bounds": [0, 100, 301, 602, 903], "masked": True, "sinks": False, "max_seqlen": 400},
    "packed single tokens": {"queries": 1, "keys": 1, "bounds": [0, 1, 1, 2, 3], "max_seqlen": 1},
    "odd head size": {"size": 13, "masked": True},
    "narrower values": {"size": 48, "value_size": 32},
    "wider values": {"size": 8, "value_size": 20},
    "widest flash head": {"size": 256, "queries": 40, "keys": 40},
    "wider head": {"size": 264, "queries": 40, "keys": 40, "bounds": [0, 7, 120]},
    "negative scale": {"scale": -0.1, "window": 50},
}


def example(device, dtype, *, queries=301, keys=301, heads=4, key_heads=2, size=64, value_size=None, **options):
    torch.manual_seed(0)
    shapes = (3, heads, queries, size), (3, key_heads, keys, size), (3, key_heads, keys, value_size or size)
    operands = [torch.randn(shape).to(device, dtype) for shape in shapes]
    if options.pop("sinks", True):
        operands.append(torch.randn(heads).mul(2).to(device, dtype))
    if options.pop("masked", False):
        mask = torch.rand(3, keys) < 0.6  # The first row has holes, and the others are padded.
        mask[1], mask[2] = torch.arange(keys) >= keys // 2, torch.arange(keys) < keys // 3
        options["key_mask"] = mask.to(device)
    if "bounds" in options:
        options["cu_seqlens"] = torch.tensor(options.pop("bounds"), device=device)
    return Example("sink_attention", tuple(operands), options)


def oracle(q, k, v, sinks=None, *, window=None, scale=None, key_mask=None, cu_seqlens=None, max_seqlen=None):
    batch, heads, queries, size = q.shape
    if cu_seqlens is not None:
        lengths = cu_seqlens.diff().tolist()
        parts = [x.transpose(0, 1).flatten(1, 2)[None].split(lengths, 2) for x in (q, k, v)]
        masks = [None] * len(lengths) if key_mask is None else key_mask.view(1, -1).split(lengths, 1)
        outs = [
            oracle(*operands, sinks, window=window, scale=scale, key_mask=mask)
            for *operands, mask in zip(*parts, masks, strict=True)
        ]
        return torch.cat(outs, 2).view(heads, batch, queries, -1).transpose(0, 1)
    keys, of_head = k.shape[2], torch.arange(heads, device=q.device) // (heads // k.shape[1])
    band = q.new_ones(queries, keys).tril(keys - queries).triu(keys - queries + 1 - min(window or math.inf, keys))
    weights = (q @ k[:, of_head].mT * (scale or size**-0.5)).exp() * band
    if key_mask is not None:
        weights = weights * key_mask[:, None, None]
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return weights @ v[:, of_head] / total.masked_fill(total == 0, 1)


def assert_right(example):
    compare(example, ops.sink_attention, oracle)
