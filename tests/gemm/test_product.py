"""`ops.gemm` in every layout, at awkward sizes."""

import itertools

import pytest
import torch

from hub_kernels import ops

from ..harness import among_nans, poisoned_memory
from .cases import assert_within, integers, laid_out, precision

LAYOUTS = ["".join(letters) for letters in itertools.product("rc", repeat=3)]


def operands(m, n, k, device, dtype, out_dtype=None):
    a, b = integers(m, k, device=device, dtype=dtype), integers(k, n, device=device, dtype=dtype, seed=1)
    return a, b, integers(m, n, device=device, dtype=out_dtype or dtype, seed=2)


@pytest.mark.parametrize(
    ("m", "n", "k", "gaps"),
    [
        (1, 1, 1, {}),
        (1, 77, 130, {}),
        (4, 1, 33, {"row_gap": 3}),
        (70, 45, 1, {}),
        (136, 264, 200, {}),
        (136, 72, 88, {"offset": 8, "row_gap": 8}),
        (136, 72, 88, {"offset": 1}),
        (131, 75, 67, {"row_gap": 5}),
        (259, 531, 301, {"offset": 3}),
        (24, 40, 9000, {}),
        (3, 35, 12_001, {"offset": 1, "row_gap": 2}),
    ],
)
def test_every_layout_is_exact_and_writes_only_out(device, dtype, m, n, k, gaps):
    for layouts, out_dtype in itertools.product(LAYOUTS, {dtype, torch.float32}):
        dense = operands(m, n, k, device, dtype, out_dtype)
        a, b, out = (laid_out(matrix, layout, **gaps) for matrix, layout in zip(dense, layouts, strict=True))
        expected = 0.5 * a.double() @ b.double() - 2 * out.double()
        with poisoned_memory():
            assert ops.gemm(a, b, out, alpha=0.5, beta=-2) is out
        assert torch.equal(out, expected.to(out_dtype)), (layouts, out_dtype)
        assert (~out._base.isnan()).sum() == out.numel(), (layouts, out_dtype)


@pytest.mark.parametrize(("m", "n", "k"), [(37, 1003, 72), (256, 520, 768), (16, 24, 70_001)])
def test_out_is_not_read_without_beta(device, dtype, m, n, k):
    a, b, out = operands(m, n, k, device, dtype)
    expected = a.double() @ b.double()
    assert torch.equal(ops.gemm(a, b, out.fill_(torch.nan)), expected.to(dtype))
    with poisoned_memory():
        assert torch.equal(ops.gemm(a, b), expected.to(dtype))
        assert torch.equal(ops.gemm(a, b, out_dtype=torch.float32), expected.float())


@pytest.mark.parametrize(("m", "n", "k"), [(37, 1003, 72), (136, 264, 64), (5, 9, 8200)])
def test_sigmoid_comes_last_and_keeps_small_values(device, dtype, m, n, k):
    for out_dtype in {dtype, torch.float32}:
        a, b, out = operands(m, n, k, device, dtype, out_dtype)
        alpha, weight = k**-0.5, b.T.contiguous()
        logits = alpha * a.double() @ b.double()
        expected = logits.sigmoid(), (logits + 3 * out.double()).sigmoid()
        new = ops.gemm(a, weight.T, alpha=alpha, sigmoid=True, out_dtype=out_dtype)
        ops.gemm(a, b, out, alpha=alpha, beta=3, sigmoid=True)
        for got, value in zip((new, out), expected, strict=True):
            assert_within(got, value, precision(out_dtype) * value)


@pytest.mark.parametrize("n", [3, 8, 127, 133, 263])
def test_rows_of_out_may_start_anywhere(device, half, n):
    a, b = integers(77, 16, device=device, dtype=half), integers(n, 16, device=device, dtype=half, seed=1).T
    buffer = torch.full((78, (n + 8) | 1), torch.nan, device=device, dtype=half)
    ops.gemm(a, b, buffer[:77, 1 : n + 1], alpha=0.5)
    assert torch.equal(buffer[:77, 1 : n + 1].double(), 0.5 * a.double() @ b.double())
    assert buffer.isnan().sum() == buffer.numel() - 77 * n


def test_a_nan_spoils_no_other_sigmoid(device, dtype):
    a, b = torch.ones(24, 8, device=device, dtype=dtype), torch.zeros(8, 16, device=device, dtype=dtype)
    a[3, 0] = b[0, 5] = torch.nan
    expected = (a.double() @ b.double()).sigmoid().to(dtype)
    torch.testing.assert_close(ops.gemm(a, b, sigmoid=True), expected, rtol=0, atol=0, equal_nan=True)


def test_infinities_and_nan_stay_in_their_rows(device, dtype):
    a, b = torch.ones(5, 19, device=device, dtype=dtype), torch.ones(19, 11, device=device, dtype=dtype)
    a[:, -1] = torch.tensor([torch.inf, -torch.inf, torch.nan, -18, -1000], device=device)
    expected = a.double().sum(1, keepdim=True).expand(5, 11)
    for sigmoid, value in ((False, expected), (True, expected.sigmoid())):
        torch.testing.assert_close(ops.gemm(a, b, sigmoid=sigmoid), value.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_views_without_a_unit_stride(device, dtype):
    a, b, out = (among_nans(matrix, step=2) for matrix in operands(9, 21, 34, device, dtype))
    for left in (a, a[:1].contiguous().expand(9, 34), a[0].contiguous().unfold(0, 26, 1)):
        right = b[: left.shape[1]]
        expected = left.double() @ right.double() + out.double()
        assert torch.equal(ops.gemm(left, right, out, beta=1), expected.to(dtype))


def test_out_may_be_a_factor(device, dtype):
    a = integers(520, 520, device=device, dtype=dtype)
    expected = a.double() @ a.double().T + a.double()
    assert torch.equal(ops.gemm(a, a.T, a, beta=1), expected.to(dtype))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 5, 3), (4, 0, 3), (4, 5, 0)])
def test_empty_operands(device, fallbacks, m, n, k):
    a, b, out = operands(m, n, k, device, torch.bfloat16)
    assert torch.equal(ops.gemm(a, b, sigmoid=True), torch.full_like(out, 0.5))
    assert torch.equal(3 * out, ops.gemm(a, b, out, beta=3))
    assert not fallbacks


@pytest.mark.parametrize("layouts", ["rr", "rc", "cr"])
@pytest.mark.parametrize("options", [{}, {"sigmoid": True}, {"sigmoid": True, "out_dtype": torch.float32}], ids=str)
def test_gradients(device, dtype, layouts, options):
    *factors, grad = operands(37, 203, 24, device, dtype, options.get("out_dtype"))
    a, b = (laid_out(matrix, layout).requires_grad_() for matrix, layout in zip(factors, layouts, strict=True))
    got = torch.autograd.grad(ops.gemm(a, b, alpha=0.05, **options), (a, b), grad)
    wide = [factor.detach().double().requires_grad_() for factor in (a, b)]
    out = 0.05 * wide[0] @ wide[1]
    expected = torch.autograd.grad(out.sigmoid() if options else out, wide, grad.double())
    for factor, ours, value in zip((a, b), got, expected, strict=True):
        assert ours.stride() == factor.stride()
        assert (ours.double() - value).norm() <= precision(dtype) * value.norm()


def test_autograd_notices_a_write_to_out(device):
    a, b, out = operands(3, 4, 5, device, torch.bfloat16)
    saved = (torch.ones_like(out, requires_grad=True) * out).sum()
    ops.gemm(a, b, out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.backward()


def test_autocast(device, half):
    a, b, _ = operands(5, 6, 7, device, torch.float32)
    with torch.autocast(device, half):
        out = ops.gemm(a.requires_grad_(), b, alpha=2)
    assert out.dtype == half
    assert torch.equal(out.float(), 2 * a @ b)
    assert torch.equal(torch.autograd.grad(out.sum(), a)[0], 2 * b.sum(1).expand(5, 7))


@pytest.mark.gpu
def test_only_a_large_plain_product_goes_to_cublas(device, dtype):
    a, b, _ = operands(256, 8200, 64, device, dtype)
    a.requires_grad_()
    for right, alpha, node in ((b, 1, "MmBackward0"), (b, 2, "_ProductBackward"), (b[:, :-1], 1, "_ProductBackward")):
        out = ops.gemm(a, right, alpha=alpha)
        assert out.grad_fn.name() == node
        assert torch.equal(out, (alpha * a.double() @ right.double()).to(dtype))


@pytest.mark.parametrize(("m", "n", "k"), [(3, 700, 300), (70, 40, 9001), (300, 600, 64)])
def test_same_bits_on_every_run_and_any_number_of_threads(device, dtype, m, n, k):
    """The shapes have few rows, sums that are split, and many tiles."""
    torch.manual_seed(0)
    a, b = torch.randn(m, k).to(device, dtype), torch.randn(k, n).to(device, dtype)
    expected = ops.gemm(a, b, out_dtype=torch.float32)
    for threads in (2, 3) if device == "cpu" else [1] * 20:
        torch.set_num_threads(threads)
        assert torch.equal(ops.gemm(a, b, out_dtype=torch.float32), expected)
