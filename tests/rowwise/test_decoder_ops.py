"""What holds for each op of a decoder alike."""

import functools
import math

import pytest
import torch

from ..harness import among_nans, assert_same_bits, force_reference, poisoned_memory
from .decoder_cases import (
    added_norm_case,
    assert_right,
    gate_case,
    loss_case,
    norm_case,
    rope_case,
    route_case,
    upstream_of,
)


def turned(device, dtype, rows, width, **options):
    return rope_case(device, dtype, width, batch=rows, tokens=2, heads=(3, 1), **options)


# Each takes a number of rows and an even width. Tensors of several axes, and labels, have the rows on their first.
CASES = {
    "rms_norm": norm_case,
    "gated_norm": functools.partial(norm_case, gated=True, groups=2),
    "add_rms_norm": functools.partial(added_norm_case, scale=0.5),
    "rope": functools.partial(turned, pairing="adjacent_to_split"),
    "normed_rope": functools.partial(turned, normed=True),
    "gated_activation": gate_case,
    "joined_gate": functools.partial(gate_case, joined=True, activation="gelu_tanh"),
    "route": functools.partial(route_case, top_k=3, normalize=False),
    "grouped_route": functools.partial(route_case, top_k=3, biased=True, score="sigmoid", groups=2),
    "cross_entropy": functools.partial(loss_case, reduction="none", label_smoothing=0.125),
}
each_case = pytest.mark.parametrize("make", CASES.values(), ids=CASES)


def verify(case, results):
    is_normed_rope = "q_weight" in case.arguments
    assert_right(case, results, coarse=results.keys() if is_normed_rope else ())


def has_rows(tensor):
    return tensor.dim() > 1 or not tensor.is_floating_point()


def with_views(case, change):
    return case.with_tensors(change).but(upstream=lambda result, seed: change(upstream_of(result, seed)))


@each_case
def test_views_among_nans(device, dtype, make):
    for width in (38, 96):
        case = make(device, dtype, 6, width)
        for layout in ({}, {"offset": 1}, {"row_gap": 3}, {"row_gap": 8}, {"step": 2}):
            views = with_views(case, functools.partial(among_nans, **layout))
            with poisoned_memory():
                verify(case, views.results())


@each_case
def test_one_unaligned_operand(device, dtype, make):
    case = make(device, dtype, 6, 96)
    for name, tensor in case.tensors.items():
        verify(case, case.given(**{name: among_nans(tensor, offset=1)}).results())
    verify(case, case.but(upstream=lambda result, seed: among_nans(upstream_of(result, seed), offset=1)).results())


@each_case
def test_transposed_and_expanded_views(device, dtype, make):
    case = make(device, dtype, 6, 38)
    transposed = with_views(case, lambda one: one.transpose(0, -1).contiguous().transpose(0, -1))
    expanded = with_views(case, lambda one: one[:1].expand(one.shape))
    summed = case.but(upstream=lambda result, _: result.new_ones(()).expand(result.shape))
    for views in (transposed, expanded, summed):
        verify(views, views.results())


@pytest.mark.parametrize("make", [norm_case, added_norm_case, gate_case])
def test_rows_that_are_not_evenly_spaced(device, dtype, make):
    case = make(device, dtype, 3, 1, 5, 24)
    for change in (
        lambda one: torch.cat([one, one * math.nan], 2)[:, :, :5],
        lambda one: torch.cat([one, one * math.nan], 1)[:, :1],
        lambda one: one.transpose(0, 2).contiguous().transpose(0, 2),
    ):
        verify(case, with_views(case, lambda one, change=change: change(one) if one.dim() > 1 else one).results())


@each_case
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_bad_row_spoils_no_other(device, dtype, make, value):
    for width in (6, 38, 96):
        case = make(device, dtype, 5, width)
        if "labels" in case.arguments:
            case.tensors["labels"].clamp_(min=0)
        expected = case.results()
        next(iter(case.tensors.values()))[2, ..., 1] = value
        results = case.results()
        for name, got in results.items():
            assert len(got) != 5 or torch.equal(got[[0, 1, 3, 4]], expected[name][[0, 1, 3, 4]]), name
        assert value == math.inf or results[1 if case.op == "route" else 0][2].isnan().any()


@each_case
def test_no_rows(device, fallbacks, make):
    case = make(device, torch.bfloat16, 2, 32)
    whole = case.results()
    for name, got in case.with_tensors(lambda one: one[:0] if has_rows(one) else one).results().items():
        assert torch.equal(got, torch.zeros_like(whole[name][:0] if len(whole[name]) == 2 else whole[name])), name
        assert got.dtype == whole[name].dtype
    assert fallbacks == []


@pytest.mark.parametrize("make", [norm_case, added_norm_case, gate_case])
def test_no_columns(device, fallbacks, make):
    assert {got.shape for got in make(device, torch.float32, 3, 0).results().values()} <= {(3, 0), (0,)}
    assert fallbacks == []


@each_case
def test_same_bits_on_every_run_and_with_any_threads(device, make):
    case = make(device, torch.float32, *((3000, 256) if device == "cuda" else (700, 208)))
    expected = case.results()
    for threads in (1,) * 5 if device == "cuda" else (2, 5):
        torch.set_num_threads(threads)
        assert_same_bits(case.results(), expected)


@each_case
def test_autocast_changes_nothing(device, dtype, make):
    case = make(device, dtype, 6, 32)
    with torch.autocast(device, torch.bfloat16):
        results = case.results()
    assert_same_bits(results, case.results())


@each_case
def test_the_reference_meets_the_same_bounds(device, dtype, make, kernel, fallbacks, monkeypatch):
    force_reference(kernel, monkeypatch)
    case = make(device, dtype, 6, 38)
    if case.op == "add_rms_norm":  # autograd rounds the norm's gradient before it adds the sum's
        assert_right(case, case.results(), coarse=("x", "residual"))
    else:
        assert_right(case, case.results())
    assert fallbacks


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", ["add_rms_norm", "normed_rope", "joined_gate", "route", "cross_entropy"])
def test_offsets_past_31_bits(device, name):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 50 * 2**30:
        pytest.skip("needs 50 GiB of free GPU memory")
    last = CASES[name](device, torch.bfloat16, 8, 256)
    rows = 2**31 // next(iter(last.tensors.values()))[0].numel() + 16

    def after_zeros(tensor):
        whole = tensor.new_zeros(rows, *tensor.shape[1:])
        whole[-8:] = tensor
        return whole

    case = last.with_tensors(lambda tensor: after_zeros(tensor) if has_rows(tensor) else tensor)
    case.upstream = lambda result, seed: after_zeros(upstream_of(result[-8:], seed))
    verify(last, {key: got[-8:] if len(got) == rows else got for key, got in case.results().items()})
