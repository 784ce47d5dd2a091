"""After a NaN or an infinity in the input, each result is either unchanged or not finite."""

import math

import pytest
import torch

from .cases import MODES, random_case

SETTINGS = {
    "few": {"num_blocks": 6},
    "half": {"num_blocks": 32, "diagonal_n_blocks": 1},
    "nearly-all": {"num_blocks": 63},
    "all": {"num_blocks": 64},
}
VALUES = (math.nan, math.inf, -math.inf)


def spoilt(case, name, value, position=70):
    copy = case.map(torch.clone)
    getattr(copy, name)[0, 1, position, 3] = value
    return copy


def assert_damage_shows(device, dtype, **options):
    case = random_case(device, dtype, heads=2, length=270, dim=8, padding="right", **options)
    case.k[..., 3] = case.k[..., 3].abs() + 0.1  # so a query can have all its logits at -inf
    clean = case.results()
    for name in "qkv":
        for value in VALUES:
            for result, got in spoilt(case, name, value).results().items():
                same = got == clean[result]
                assert (same | ~got.isfinite()).all(), f"{value} in {name} silently changes {result}"
                assert same[1].all() and same[0, 0].all() and same[0, 1, 243:].all(), "it reaches others, or padding"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("setting", SETTINGS)
def test_no_result_changes_silently(device, dtype, mode, setting):
    assert_damage_shows(device, dtype, approx_mode=mode, **SETTINGS[setting])


@pytest.mark.parametrize("mode", MODES)
def test_a_given_selection(device, mode):
    selection = torch.rand(2, 2, 9, 9, generator=torch.Generator().manual_seed(0)) < 0.3
    assert_damage_shows(device, torch.float32, approx_mode=mode, selection=selection.to(device))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("value", VALUES)
def test_with_all_blocks_only_what_reads_the_value_is_lost(device, dtype, mode, value):
    case = random_case(device, dtype, num_blocks=25, approx_mode=mode)
    lost = {name: ~spoilt(case, name, value)()[0, 1].isfinite() for name in "qkv"}
    assert lost["q"].any(1).nonzero().tolist() == [[70]]
    assert lost["v"].any(0).nonzero().tolist() == [[3]]
    assert lost["k"].all()


def assert_only_doubtful_rows_are_lost(device, blocks, budget):
    """The spoilt row might take none of the budget, or a whole row's worth. Rows that are the same in both stay."""
    case = random_case(device, torch.float32, batch=1, heads=2, length=32 * blocks, dim=8, num_blocks=budget)
    greedy = case.map(torch.clone)
    greedy.q[0, 1, :32] = 0  # all its pairs tie with the best, and come first
    least, most = (greedy.replace(num_blocks=count).selection()[0, 1] for count in (budget, budget + blocks))
    kept = (least == most).all(1)
    kept[0] = False
    assert 0 < kept.sum() < blocks - 1

    bad, expected = spoilt(case, "q", math.nan, position=5), case.selection()
    expected[0, 1] &= kept[:, None]
    assert torch.equal(bad.selection(), expected)
    for out in (bad(), bad.replace(selection=expected)()):
        assert torch.equal(out[0, 1].isfinite().any(1), kept.repeat_interleave(32))


@pytest.mark.parametrize(("blocks", "budget"), [(16, 64), (100, 800), (520, 4000)])
def test_only_doubtful_rows_are_lost(device, blocks, budget):
    assert_only_doubtful_rows_are_lost(device, blocks, budget)


def test_logits_that_overflow_leave_no_row_without_its_blocks(device):
    case = random_case(device, torch.float32, num_blocks=15)
    case.q[0, 1, 70], case.k[0, 1, 70] = 1e30, 1e30
    assert (case.selection().sum((2, 3)) == 15).all()
