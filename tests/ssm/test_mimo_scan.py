"""Outputs and every gradient of the native scan, over sizes and options."""

import math

import pytest
import torch

from ..harness import assert_same_bits, poisoned_memory
from .mimo_cases import OPTIONAL, assert_matches, check, random_case, without

LAYER = without("norm_w")


@pytest.fixture(autouse=True)
def poison():
    with poisoned_memory():
        yield


@pytest.mark.parametrize(("rank", "present"), [(4, LAYER), (1, ("skip",))], ids=["mamba3", "mamba2"])
def test_published_sizes(device, dtype, rank, present):
    check(random_case(device, dtype, length=300, width=64, rank=rank, groups=1, states=128, angles=32, present=present))


@pytest.mark.parametrize("rank", range(1, 9))
@pytest.mark.parametrize("pairing", ["split", "adjacent"])
def test_ranks(device, rank, pairing):
    check(random_case(device, rank=rank, pairing=pairing, length=75, carried=pairing == "split"))


@pytest.mark.parametrize(
    ("width", "states", "angles", "groups", "pairing"),
    [
        (8, 16, 8, 1, "split"),
        (24, 48, 24, 6, "adjacent"),
        (40, 80, 16, 3, "split"),
        (56, 112, 40, 2, "adjacent"),
        (64, 64, 16, 1, "split"),
        (64, 128, 64, 2, "split"),
        (5, 6, 3, 3, "split"),
        (33, 37, 17, 1, "adjacent"),
    ],
)
def test_sizes(device, width, states, angles, groups, pairing):
    sizes = {"width": width, "states": states, "angles": angles, "groups": groups}
    check(random_case(device, heads=6, rank=4, length=35, pairing=pairing, carried=True, **sizes))


@pytest.mark.cpu_only
def test_odd_sizes_in_each_dtype(device, dtype):
    check(random_case(device, dtype, width=19, states=42, angles=19, rank=3, length=67, carried=True))


@pytest.mark.parametrize("name", OPTIONAL)
def test_one_input_absent(device, name):
    check(random_case(device, length=40, present=without(name, "w_z" if name == "z" else name), carried=True))


@pytest.mark.parametrize("name", [None, *OPTIONAL])
def test_one_input_present(device, name):
    rank = 1 if name in (None, "omega", "z", "skip", "norm_w", "b_bias") else 3
    check(random_case(device, length=70, rank=rank, present=(name, "z" if name == "w_z" else name)))


@pytest.mark.parametrize(("rank", "lengths"), [(4, (1, 2, 15, 16, 17)), (1, (1, 63, 64, 65))], ids=["rank4", "rank1"])
def test_lengths_around_a_chunk(device, rank, lengths):
    for length in lengths:
        check(random_case(device, rank=rank, length=length, carried=length % 2 == 1))


@pytest.mark.parametrize("rank", [1, 2, 3, 4, 8])
def test_lengths_around_checkpoints(device, kernel, rank):
    interval = kernel.mimo.native.checkpoint_interval(rank)
    for length in (interval - 1, interval, interval + 1, 3 * interval + 5):
        check(random_case(device, batch=1, heads=2, groups=1, rank=rank, length=length, carried=length % 2 == 1))


@pytest.mark.parametrize(("rank", "present", "carried"), [(4, OPTIONAL, True), (1, (), False), (1, LAYER, True)])
def test_one_long_sequence(device, rank, present, carried):
    length = 3000 if device == "cpu" else 16_391
    check(random_case(device, batch=1, heads=2, groups=1, length=length, rank=rank, present=present, carried=carried))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batch", "heads", "length", "rank"),
    [(2, 12, 6001, 4), (3, 32, 6001, 1), (4, 64, 2100, 4), (2, 60, 4400, 4), (5, 900, 40, 4), (1, 66_000, 9, 1)],
)
def test_more_than_4096_chunks(device, batch, heads, length, rank):
    check(random_case(device, batch=batch, heads=heads, length=length, rank=rank, width=8, states=16, carried=True))


@pytest.mark.parametrize(("heads", "groups"), [(96, 1), (70, 35)])
def test_many_heads(device, heads, groups):
    check(random_case(device, batch=3, heads=heads, groups=groups, length=20, width=8, states=16))


@pytest.mark.parametrize("length", [255, 257, 1000])
def test_very_strong_decay(device, length):
    """The heads forget at once, nearly at once, at some tokens, and never.

    Without memory, o at rank 1 is a multiple of v that may be near zero. The norm of that is ill-conditioned.
    """
    rank, present = (1, LAYER) if length == 257 else (4, OPTIONAL)
    case = random_case(device, batch=1, length=length, rank=rank, present=present, carried=True)
    log_decay = case.tensors["log_decay"]
    log_decay[..., 0], log_decay[..., 1], log_decay[..., 3] = -1e4, -20, 0
    log_decay[:, ::7, 2], log_decay[:, 5::50, 2] = -300, -math.inf
    check(case)


def test_saturated_gates_and_angles(device):
    case = random_case(device, present=LAYER)
    check(case.replace(**{name: 40 * case.tensors[name] for name in ("z", "trap", "omega")}))


def test_slow_steady_rotation(device):
    case = random_case(device, batch=1, length=2000, heads=2, rank=1, present=("omega",), carried=True)
    check(case.replace(omega=torch.full_like(case.tensors["omega"], 1e-3)))


def test_later_tokens_change_nothing_earlier(device):
    case = random_case(device, length=150)
    case.cotangents["y"][:, 101:] = 0
    results, other = case.results(), random_case(device, length=150, seed=1)
    for name in ("x", "b", "c", "z"):
        assert not results[name][:, 101:].any()
        case.tensors[name][:, 101:] = other.tensors[name][:, 101:]
    assert torch.equal(case.results()["y"][:, :101], results["y"][:, :101])


def test_nan_stays_in_its_row(device):
    case = random_case(device)
    clean = case.outputs()["y"]
    case.tensors["x"][0, 30, 1, 2] = math.nan
    y = case.outputs()["y"]
    assert y[0, 30:, 1, 2].isnan().all()
    assert torch.equal(y[1], clean[1])


@pytest.mark.parametrize(("batch", "length"), [(8, 130), (1, 1100)])
def test_same_bits_20_times(device, batch, length):
    case = random_case(device, torch.bfloat16, batch=batch, length=length, rank=4, groups=1, carried=True)
    first = case.results()
    for _ in range(19):
        assert_same_bits(case.results(), first)


@pytest.mark.cpu_only
def test_same_bits_for_any_number_of_threads(device):
    case = random_case(device, batch=5, heads=6, groups=3, length=300, present=without("trap"))
    first = case.results()
    for threads in (2, 5):
        torch.set_num_threads(threads)
        assert_same_bits(case.results(), first)


@pytest.mark.cpu_only
def test_a_wrong_result_is_noticed(device):
    case = random_case(device, torch.bfloat16, carried=True)
    expected = case.expected()
    for name, result in case.results().items():
        with pytest.raises(AssertionError, match=name):
            assert_matches(case, {name: result / 2}, expected)
