"""The Python that CUDA runs, on the CPU: blocks of plain products, and the calls of torch's FlashAttention."""

import math
from itertools import pairwise

import pytest
import torch

from .cases import CASES, assert_right, example

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize("case", CASES)
def test_plain_blocks(kernel, monkeypatch, case):
    monkeypatch.setattr(kernel.blocks, "_FUSED_DEVICE", None)
    assert_right(example("cpu", torch.float32, **{"size": 8} | CASES[case]))


def flash_scores(q, k, bounds, longest, scale, window_size_left=None, window_size_right=None):
    """[heads, queries, keys] for each row of the batch, from operands that the real op would take."""
    assert q.dim() == (4 if bounds is None else 3) and q.shape[-1] <= 256 and scale > 0
    queries, keys = q.shape[-3], k.shape[-3]
    k = k.repeat_interleave(q.shape[-2] // k.shape[-2], -2)
    band = torch.ones(queries, keys).tril(keys - queries)
    if window_size_left is not None:
        band = band.triu(keys - queries - window_size_left)
    if bounds is not None:
        assert bounds.dtype == torch.int32 and longest >= max(2, bounds.diff().max())
        band = band * torch.block_diag(*(torch.ones(b - a, b - a) for a, b in pairwise(bounds.tolist())))
    return torch.einsum("...qhd,...khd->...hqk", q.float(), k.float()).mul(scale).masked_fill(band == 0, -math.inf), k


def assert_aligned(*tensors):
    for x in tensors:
        assert x.stride(-1) == 1 and x.data_ptr() % 16 == 0 and not any(n % 8 for n in (*x.stride()[:-1], x.shape[-1]))


def flash_forward(q, k, v, bounds, _, longest, __, dropout, causal, debug, **options):
    assert_aligned(q, k, v)
    scores, _ = flash_scores(q, k, bounds, longest, **options)
    lse = scores.logsumexp(-1).nan_to_num(neginf=math.inf)
    v = v.repeat_interleave(q.shape[-2] // v.shape[-2], -2)
    out = torch.einsum("...hqk,...khd->...qhd", (scores - lse[..., None]).exp(), v.float())
    return torch.empty_like(q).copy_(out), lse.contiguous(), *torch.empty(3, 0)


def flash_backward(grad, q, k, v, out, lse, bounds, _, longest, __, dropout, causal, seed, unused, **options):
    assert_aligned(grad, q, k, v, out)
    assert lse.is_contiguous() and lse.dim() == q.dim() - 1
    scores, keys = flash_scores(q, k, bounds, longest, **options)
    grad, weights = grad.float(), (scores - lse[..., None]).exp()
    values = v.repeat_interleave(q.shape[-2] // v.shape[-2], -2).float()
    slopes = torch.einsum("...qhd,...khd->...hqk", grad, values) - (grad * out).sum(-1).mT[..., None]
    slopes = slopes * weights * options["scale"]
    grad_k, grad_v = (
        torch.einsum("...hqk,...qhd->...khd", *pair).unflatten(-2, (k.shape[-2], -1)).sum(-2).to(k.dtype)
        for pair in ((slopes, q.float()), (weights, grad))
    )
    return torch.einsum("...hqk,...khd->...qhd", slopes, keys.float()).to(q.dtype), grad_k, grad_v


@pytest.mark.parametrize("case", [case for case in CASES if case not in ("wider head", "negative scale")])
def test_the_calls_of_flash_attention(kernel, monkeypatch, case):
    monkeypatch.setattr(kernel.flash, "_DEVICE", "cpu")
    monkeypatch.setattr(kernel.autograd, "blocks", None)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", flash_forward, "CPU")
        library.impl("_flash_attention_backward", flash_backward, "CPU")
        assert_right(example("cpu", torch.float16, **{"size": 8} | CASES[case]))
