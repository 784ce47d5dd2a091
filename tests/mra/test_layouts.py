"""Strided views, huge offsets and many heads."""

import dataclasses

import pytest
import torch

from ..harness import among_nans, assert_same_bits
from .cases import Case, assert_matches, check, random_case

LAYOUTS = {
    "projection": lambda x: among_nans(x.transpose(1, 2), row_gap=16).transpose(1, 2),
    "odd offset": lambda x: among_nans(x, offset=1),
    "odd rows": lambda x: among_nans(x, row_gap=3),
    "every other feature": lambda x: among_nans(x, step=2),
    "features first": lambda x: among_nans(x.mT).mT,
    "heads first": lambda x: among_nans(x.transpose(0, 1), offset=8).transpose(0, 1),
}


def test_views_change_no_bit(device, dtype):
    for shape in ({"padding": "right"}, {"batch": 1, "heads": 1, "length": 1}, {"length": 33, "dim": 5}):
        case = random_case(device, dtype, **shape)
        expected = case.results()
        for layout in LAYOUTS.values():
            assert_same_bits(case.map(layout).results(), expected)
        tensors = (case.q, case.k, case.v, case.grad_out)
        mixed = [layout(tensor) for layout, tensor in zip(LAYOUTS.values(), tensors, strict=False)]
        assert_same_bits(Case(*mixed, case.mask, case.options).results(), expected)


def test_broadcast_operands(device, dtype):
    case = random_case(device, dtype)
    k, v = case.k[:, :1].expand_as(case.k), case.v[:1].expand_as(case.v)
    check(dataclasses.replace(case, k=k, v=v, grad_out=case.q.new_ones(()).expand_as(v)))


def test_results_are_stored_as_a_model_wants_them(device):
    for dim in (24, 5):
        case = random_case(device, torch.bfloat16, dim=dim)
        assert case().transpose(1, 2).is_contiguous()
    assert all(one.transpose(1, 2).is_contiguous() for one in random_case(device, torch.float32).results().values())


def test_projections_are_read_in_place(device):
    case = random_case(device, torch.bfloat16, padding="right").map(LAYOUTS["projection"])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        case.results()
    names = {event.name.partition("::")[2] for event in profile.events()}
    assert "attend_backward" in names and not names & {"copy_", "clone"}


@pytest.mark.slow
@pytest.mark.parametrize("far_axis", [0, 1, 2], ids=["batch", "heads", "rows"])
def test_small_tensors_spread_over_a_huge_buffer(device, far_axis):
    """On the CPU, only the pages that the views touch take memory."""
    case = random_case(device, torch.bfloat16, length=70)
    together = torch.stack([case.q, case.k, case.v, case.grad_out])
    strides = list(together.stride())
    strides[1 + far_axis] = (2**31 // (case.q.shape[far_axis] - 1) // together.numel() + 1) * together.numel()
    spread = torch.empty_strided(together.shape, strides, dtype=together.dtype, device=device).copy_(together)
    assert_same_bits(Case(*spread.unbind(), None, case.options).results(), case.results())


def assert_copies_match(case, copies, axis):
    """Repeats a case along the batch or the heads, and compares the first and the last copy with the oracle."""
    many = case.map(lambda tensor: tensor.repeat(*(copies if one == axis else 1 for one in range(4))))
    if axis == 0:
        many.mask = case.mask.repeat(copies, 1)
    results, size = many.results(), case.q.shape[axis]
    assert torch.equal(many(), results["out"])
    first, last = ({name: one.narrow(axis, start, size) for name, one in results.items()} for start in (0, -size))
    assert_matches(case, last, case.expected())
    assert_same_bits(first, last)


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, 1], ids=["batch", "heads"])
def test_over_65535_heads(device, axis):
    sizes = {"batch": 3, "heads": 1} if axis == 0 else {"batch": 1, "heads": 3}
    case = random_case(device, torch.bfloat16, length=40, dim=8, padding="right", num_blocks=1, **sizes)
    assert_copies_match(case, 22_000, axis)


@pytest.mark.slow
@pytest.mark.gpu
def test_results_of_over_2_to_the_31_elements(device):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 60 * 2**30:
        pytest.skip("needs 60 GiB of free GPU memory")
    case = random_case(device, torch.bfloat16, heads=4, length=512, dim=128, padding="right", num_blocks=32)
    assert_copies_match(case, 2**31 // case.q.numel() + 2, axis=0)


@pytest.mark.slow
def test_longest_sequence(device):
    """Tokens lie in the first and the last blocks only, so the result is that of those blocks put side by side."""
    short = random_case(device, torch.float32, batch=1, heads=1, length=256, dim=8, padding="scattered", num_blocks=20)

    def spread(tensor, axis):
        first, last = tensor.chunk(2, axis)
        gap = tensor.new_zeros((*tensor.shape[:axis], 262_144 - 256, *tensor.shape[axis + 1 :]))
        return torch.cat([first, gap, last], axis)

    long = dataclasses.replace(short.map(lambda tensor: spread(tensor, 2)), mask=spread(short.mask, 1))
    assert_matches(long, long.results(), {name: spread(one, 2) for name, one in short.expected().items()})
