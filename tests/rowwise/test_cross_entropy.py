"""Cross-entropy on logits, against torch's own."""

import math

import pytest
import torch

from hub_kernels import ops

from ..harness import assert_same_bits, poisoned_memory
from .decoder_cases import check, loss_case, upstream_of

# On a GPU, rows of an odd size start at every alignment, and a block takes 8192 or 16384 logits at once.
SHAPES = [(1, 1), (9, 2), (17, 3), (9, 7), (9, 8), (2, 9, 17), (9, 257), (9, 2049), (5, 16384), (9, 16401), (3, 70_003)]
OPTIONS = [{}, {"label_smoothing": 0.125}, {"label_smoothing": 1.0}, {"scale": 0.25}, {"scale": -2.0}, {"cap": 2.0}]
OPTIONS += [{"cap": 30.0}, {"cap": 1e4}, {"label_smoothing": 0.125, "scale": 2.0, "cap": 10.0}]


@pytest.mark.parametrize("options", [OPTIONS[0], OPTIONS[-1]], ids=str)
def test_numbers_of_classes(device, dtype, options):
    for shape in [*SHAPES, *([(300, 50_257), (20, 151_936)] if device == "cuda" else [])]:
        check(loss_case(device, dtype, *shape, reduction="none", **options))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_options(device, dtype, reduction):
    for options in OPTIONS:
        check(loss_case(device, dtype, 2, 7, 301, reduction=reduction, **options))


def test_every_label_at_every_alignment(device, dtype):
    case = loss_case(device, dtype, 35, 8, 35, reduction="none")
    check(case.given(labels=torch.arange(35, device=device)[:, None].expand(35, 8)))


def test_other_kinds_of_labels(device, dtype):
    case = loss_case(device, dtype, 40, 5)
    labels = case.tensors["labels"]
    check(case.given(labels=labels.int()))
    check(case.given(labels=labels.clamp(min=0), ignore_index=0))
    check(case.given(labels=labels.where(labels >= 0, 5), ignore_index=5))
    assert ops.cross_entropy(case.tensors["logits"][0], labels[0]) == case.given(reduction="none")()[0][0]


def test_shifted_logits(device, dtype):
    case = loss_case(device, dtype, 3, 6, 37)
    check(case.given(logits=case.tensors["logits"][:, :-1], labels=case.tensors["labels"][:, 1:]))


@pytest.mark.parametrize("offset", [-10_000, 10_000])
def test_a_large_offset(device, dtype, offset):
    case = loss_case(device, dtype, 9, 2500, reduction="none")
    check(case.given(logits=case.tensors["logits"] + offset))


@pytest.mark.parametrize("cap", [None, 5.0])
@pytest.mark.parametrize("is_finite", [False, True])
def test_masked_classes(device, dtype, cap, is_finite):
    """Whole blocks and threads see nothing else."""
    case = loss_case(device, dtype, 6, 20_001, reduction="none", cap=cap)
    logits, mask = case.tensors["logits"], torch.finfo(dtype).min if is_finite else -math.inf
    logits[0, :19_999] = logits[1, 1:-2] = logits[2, 1::2] = logits[3, :-1] = mask
    results = check(case.given(labels=torch.full((6,), 20_000, device=device)))
    assert cap or not results["logits"][logits == mask].any()


@pytest.mark.parametrize("smoothing", [0.0, 0.125])
def test_a_masked_label_has_an_infinite_loss(device, dtype, smoothing):
    logits, labels = torch.tensor([[0, -math.inf, 1]], device=device, dtype=dtype), torch.tensor([1], device=device)
    assert ops.cross_entropy(logits, labels, label_smoothing=smoothing) == math.inf


def test_ignored_tokens_may_hold_anything(device, dtype):
    case = loss_case(device, dtype, 19, 301, reduction="none", label_smoothing=0.125)
    expected, ignored = case.results(), case.tensors["labels"] == -100
    case.tensors["logits"][ignored] = math.nan
    case.upstream = lambda result, seed: upstream_of(result, seed).masked_fill(ignored, math.nan)
    assert_same_bits(case.results(), expected)
    assert ignored.any() and not expected["logits"][ignored].any() and not expected[0][ignored].any()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_all_tokens_ignored(device, dtype, reduction):
    case = loss_case(device, dtype, 9, 37, reduction=reduction).given(labels=torch.full((9,), -100, device=device))
    with poisoned_memory():
        results = case.results()
    assert results[0].isnan() if reduction == "mean" else not results[0].any()
    assert not results["logits"].any()


def test_a_scaled_loss_keeps_small_gradients(device):
    """Without the factor, most of them would round to zero."""
    case = loss_case(device, torch.float16, 64, 3001)
    check(case.but(upstream=lambda loss, _: torch.full_like(loss, 2.0**20)))


@pytest.mark.parametrize("label", [-1, 37, 2**32 + 1])
def test_a_label_outside_the_classes(device, label):
    case = loss_case(device, torch.float32, 3, 37, reduction="none")
    expected = case.results()
    case.tensors["labels"][1] = label
    if device == "cpu":
        with pytest.raises(ValueError, match=f"expected labels from 0 to 36, or -100 .* got {label}"):
            case()
    else:
        for name, got in case.results().items():
            assert got[1].isnan().all() and torch.equal(got[::2], expected[name][::2])
