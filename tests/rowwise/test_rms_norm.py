"""The RMS norms, in each form and for every way in which the kernels divide rows."""

import functools
import itertools

import pytest
import torch

from hub_kernels import ops

from ..harness import among_nans, force_reference, poisoned_memory
from .cases import assert_close
from .decoder_cases import added_norm_case, check, norm_case, upstream_of

FORMS = {
    "plain": norm_case,
    "added": added_norm_case,
    "gate_first": functools.partial(norm_case, gated=True, gate_first=True),
    "gate_last": functools.partial(norm_case, gated=True),
}
FLOATS = (torch.float32, torch.bfloat16, torch.float16)

# Teams within a warp and of several warps, with a last one that lacks a row; one batch and several; aligned and not.
NARROW = [(1,), (3, 1), (5, 2), (70, 7), (131, 8), (9, 13), (2, 3, 5, 24), (37, 64), (11, 197), (33, 256), (13, 1536)]
WIDE = [(7, 1001), (5, 2880), (3, 4096), (2, 9001), (2, 16384), (2, 16392), (2, 70_003), (1, 140_000)]


@pytest.mark.parametrize("form", FORMS)
def test_widths(device, dtype, form):
    for shape in (*NARROW, *WIDE):
        results = check(FORMS[form](device, dtype, *shape))
        assert all(result.is_contiguous() for result in results.values())


@pytest.mark.parametrize("form", FORMS)
def test_many_rows(device, dtype, form):
    """On a GPU a thread then holds more of a row, and a block sums the weight's gradient over several rounds."""
    on_gpu = [(70_001, 128), (5501, 768), (2101, 4096), (701, 8192), (2101, 1001), (301, 32776), (140, 65544)]
    for shape in [(1100, 40), (5000, 3), *(on_gpu if device == "cuda" else [])]:
        case = FORMS[form](device, dtype, *shape)
        check(case.but(upstream=lambda result, seed: upstream_of(result, seed) / 4))  # keeps the sums within fp16
        check(case.but(frozen=("weight",)))


@pytest.mark.parametrize("form", ["plain", "gate_first", "gate_last"])
def test_groups(device, dtype, form):
    on_gpu = [(1500, 8, 512), (3, 600, 8)] if device == "cuda" else []
    for rows, groups, size in [(5, 3, 1), (19, 2, 4), (7, 3, 37), (70, 8, 64), (2, 2, 17_000), *on_gpu]:
        case = FORMS[form](device, dtype, rows, groups * size, groups=groups)
        check(case)
        check(case.but(frozen=("weight",)))


@pytest.mark.parametrize("form", ["gate_first", "gate_last"])
def test_sigmoid_gate(device, dtype, form):
    for width in (37, 96):
        check(FORMS[form](device, dtype, 9, width, gate_activation="sigmoid"))


@pytest.mark.parametrize("form", FORMS)
def test_weights_that_are_absent_offset_or_frozen(device, dtype, form):
    for shape in ((19, 72), (5, 33)):
        case = FORMS[form](device, dtype, *shape)
        check(case.given(weight=None))
        check(case.given(weight=None, weight_offset=1.0))
        check(case.given(weight=case.arguments["weight"] - 1, weight_offset=1.0))
        for name in case.tensors:
            check(case.but(frozen=(name,)))


@pytest.mark.parametrize(("form", "other"), [("added", "residual"), ("gate_first", "gate"), ("gate_last", "gate")])
def test_mixed_dtypes(device, dtype, form, other):
    for width, weight_dtype, other_dtype in itertools.product((50, 64), FLOATS, FLOATS):
        case = FORMS[form](device, dtype, 9, width)
        check(
            case.given(weight=case.tensors["weight"].to(weight_dtype), **{other: case.tensors[other].to(other_dtype)})
        )


def test_a_scaled_branch(device, dtype):
    for width in (37, 96):
        check(added_norm_case(device, dtype, 9, width, scale=0.375), twice=("x",))


def test_the_reference_does_not_round_the_scale(device, kernel, fallbacks, monkeypatch):
    force_reference(kernel, monkeypatch)
    case = added_norm_case(device, torch.bfloat16, 9, 96, scale=0.22)
    assert_close(case()[1], case.expected()[1], floor=1)


@pytest.mark.parametrize("used", [0, 1])
def test_only_the_norm_or_only_the_sum_is_used(device, dtype, used):
    case = added_norm_case(device, dtype, 9, 96, scale=0.5)
    check(case.but(upstream=lambda result, place: upstream_of(result, place) if place == used else None))


def test_it_is_torchs_norm_for_rows_of_any_size(device, dtype):
    """The squares of the largest overflow fp16, and the default eps outweighs the smallest."""
    sizes = torch.tensor([0, 1e-4, 1e-3, 1, 3000], device=device, dtype=dtype)
    case = norm_case(device, dtype, 5, 200)
    x, weight = case.tensors["x"] * sizes[:, None], case.tensors["weight"]
    assert_close(ops.rms_norm(x, weight), torch.nn.functional.rms_norm(x.double(), (200,), weight.double(), 1e-6))


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(1, 1, 8), (3, 2, 1544), (67, 8192)], ids=str)
def test_a_residual_in_fp32_between_narrow_layers(kernel, device, narrow, shape):
    """Its values are beyond the range of float16."""
    torch.manual_seed(0)
    residual = among_nans(1e5 * torch.randn(shape, device=device), offset=1, row_gap=3)
    branch = among_nans((1e4 * torch.randn(shape, device=device)).to(narrow))
    weight = among_nans(torch.randn(shape[-1], device=device).to(narrow), step=2)
    with poisoned_memory():
        total, normed = kernel.wide_residual(residual, branch, weight, 1e9)
    assert torch.equal(total, residual + branch)
    expected = torch.nn.functional.rms_norm(total.double(), shape[-1:], weight.double(), 1e9)
    torch.testing.assert_close(normed.double(), expected, rtol=0.51 * torch.finfo(narrow).eps, atol=1e-7)
    assert torch.equal(kernel.wide_residual(total, None, weight, 1e9)[1], normed)
    assert torch.equal(kernel.wide_residual(residual, branch, None)[0], total)
    assert kernel.wide_residual(residual, branch, weight.requires_grad_()) is None
