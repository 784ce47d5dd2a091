"""The plain PyTorch path, and when a native build takes it."""

import pytest
import torch

from hub_kernels import ops

from ..harness import assert_same_bits, force_reference
from .cases import check, check_step, exact_classifier, integers, random_classifier


@pytest.fixture
def plain(kernel, fallbacks, monkeypatch):
    force_reference(kernel, monkeypatch)


@pytest.mark.parametrize("reduction", ["sum", "mean", "none"])
def test_loss(device, dtype, plain, reduction):
    check(random_classifier(device, dtype), reduction=reduction, scale=100.0, chunk_size=100)
    check(random_classifier(device, dtype, bias=None, most=0), reduction=reduction, scale=100.0)


def test_step(device, dtype, plain):
    check_step(random_classifier(device, dtype, bias="own"), chunk_size=100, weight_decay=0.5)
    check_step(random_classifier(device, dtype, bias=None), reduction="mean", lr=1000.0)


def test_step_rounds_like_the_kernel(device, half, kernel, fallbacks, monkeypatch):
    classifier, options = exact_classifier(device, half), {"lr": 0.3, "weight_decay": 0.125, "seed": -5}
    native = classifier.step(**options)
    force_reference(kernel, monkeypatch)
    results = classifier.step(chunk_size=100, **options)
    assert_same_bits({name: results[name] for name in ("weight", "bias")}, native)


def test_product_is_rounded_once_under_autocast_too(device, half, plain):
    a, b, out = (integers(*shape, device=device, dtype=half) for shape in ((5, 9000), (9000, 7), (5, 7)))
    expected = a.double() @ b.double()
    with torch.autocast(device, half):
        assert torch.equal(ops.gemm(a, b, out_dtype=torch.float32), expected.float())
    assert torch.equal((0.5 * expected - out).to(half), ops.gemm(a, b, out, alpha=0.5, beta=-1))
    assert torch.equal(ops.gemm(a, b, out.fill_(torch.nan), alpha=0, sigmoid=True), torch.full_like(out, 0.5))


def test_float64_falls_back_and_says_so(device, fallbacks):
    x, weight, positives, bias = random_classifier(device, torch.float64, rows=3, width=4, labels=5).arguments
    leaves = [tensor.double().requires_grad_() for tensor in (x, weight, bias)]

    def function(x, weight, bias):
        losses = ops.linear_bce(x, weight, positives, bias, reduction="none", chunk_size=2)
        return losses, ops.gemm(x, weight.T, alpha=0.5, sigmoid=True)

    assert torch.autograd.gradcheck(function, leaves, fast_mode=True)
    assert {reason.split(":")[0] for reason in fallbacks} == {"linear_bce", "gemm"}
    assert "got torch.float64" in fallbacks[0]


@pytest.mark.parametrize("sizes", [{"rows": 0}, {"width": 0}], ids=str)
def test_empty_operands(device, fallbacks, sizes):
    classifier = random_classifier(device, torch.bfloat16, **sizes)
    check(classifier, reduction="none")
    check_step(classifier, weight_decay=0.5)
    assert not fallbacks
