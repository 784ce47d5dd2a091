"""The sizes and inputs of Mamba-3's MIMO models, for which the CUDA kernels are compiled a second time."""

import functools

import pytest

from ..harness import among_nans, assert_same_bits, poisoned_memory
from .mimo_cases import BOUNDS, assert_matches, check, packed_case, random_case, without

SIZES = {"width": 64, "rank": 4, "states": 128, "angles": 32, "present": without("norm_w")}
published_case = functools.partial(random_case, **SIZES)


@pytest.fixture(autouse=True)
def poison():
    with poisoned_memory():
        yield


@pytest.mark.parametrize("length", [1, 15, 16, 33, 257])
def test_lengths(device, length):
    check(published_case(device, length=length, carried=length != 16))


@pytest.mark.parametrize("name", ["trap", "z", "b_bias", "c_bias", "w_x", "w_o", "skip"])
def test_one_input_absent(device, name):
    check(published_case(device, length=20, present=without("norm_w", name, "w_z" if name == "z" else name)))


@pytest.mark.parametrize("name", BOUNDS)
def test_packed_sequences(device, name):
    check(packed_case(device, name, heads=2, groups=1, **SIZES))


def test_views(device):
    case = published_case(device, length=37, carried=True)
    views = {name: among_nans(tensor, offset=8, row_gap=24) for name, tensor in case.tensors.items()}
    views["c"] = case.tensors["c"].permute(3, 2, 1, 0, 4).contiguous().permute(3, 2, 1, 0, 4)
    assert_matches(case, case.replace(**views).results(), case.expected())


@pytest.mark.parametrize("axis", range(4), ids=["samples", "tokens", "ranks", "groups"])
def test_expanded_vectors(device, axis):
    case = published_case(device, length=21)
    b = case.tensors["b"]
    check(case.replace(b=b.narrow(axis, 0, 1).expand_as(b)))


@pytest.mark.slow
@pytest.mark.parametrize(("batch", "length", "heads"), [(9, 530, 31), (1, 4100, 5)], ids=["windows", "pieces"])
def test_many_heads_for_each_thread_block(device, batch, length, heads):
    if device == "cpu":
        batch, length = 1, 130
    case = published_case(device, batch=batch, length=length, heads=heads, groups=1, carried=True)
    assert_same_bits(case.results(), check(case))
