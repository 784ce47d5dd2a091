"""The CPU's scan in bfloat16. It goes by chunks where the processor multiplies that dtype, and by tokens elsewhere."""

import math

import pytest
import torch

from ..harness import assert_same_bits, poisoned_memory
from .mimo_cases import BOUNDS, OPTIONAL, assert_matches, check, packed_case, random_case, without

pytestmark = pytest.mark.cpu_only
LAYER = without("norm_w")


@pytest.fixture(autouse=True)
def poison():
    with poisoned_memory():
        yield


def bf16_case(device, **options):
    return random_case(device, torch.bfloat16, **{"batch": 1, "carried": True, "present": LAYER} | options)


@pytest.mark.parametrize("rank", range(1, 9))
def test_ranks_across_checkpoints(device, rank):
    """The last block is too short for a chunk at the lower ranks."""
    check(bf16_case(device, rank=rank, length=131, pairing="split" if rank % 2 else "adjacent"))


@pytest.mark.parametrize(("width", "states", "angles"), [(1, 2, 1), (33, 18, 9), (40, 300, 3), (270, 24, 12)])
def test_sizes_that_fill_no_vector(device, width, states, angles):
    check(bf16_case(device, length=49, heads=2, width=width, states=states, angles=angles))


@pytest.mark.parametrize("present", [(), ("skip",), ("omega",), OPTIONAL], ids=len)
def test_inputs(device, present):
    check(bf16_case(device, present=present))


@pytest.mark.parametrize("name", BOUNDS)
def test_packed(device, name):
    check(packed_case(device, name, torch.bfloat16, present=LAYER))


@pytest.mark.parametrize("log_decay", [0, -2, -12])
def test_a_decay_has_the_same_relative_error_however_strong(device, log_decay):
    """Under strong decay its gradient is tiny beside a token's other terms, whose rounding errors must not reach it."""
    case = bf16_case(device, length=256, rank=1, present=("skip",), carried=False)
    case.tensors["log_decay"].fill_(log_decay)
    got, truth = case.results()["log_decay"].double(), case.expected()["log_decay"]
    assert (got - truth).norm() <= 2**-7 * truth.norm()


@pytest.mark.parametrize("name", ["x", "b", "c", "dt", "log_decay"])
def test_a_nan_reaches_no_earlier_token(device, name):
    case = bf16_case(device, carried=False)
    expected = {"y": case.expected()["y"][:, :45]}
    case.tensors[name][:, 45] = math.nan
    y = case.outputs()["y"]
    assert y[:, 45].isnan().all()
    assert_matches(case, {"y": y[:, :45]}, expected)


def test_same_bits_for_any_number_of_threads(device):
    case = bf16_case(device, batch=2, length=300, width=64, states=64)
    alone = case.results()
    torch.set_num_threads(3)
    assert_same_bits(case.results(), alone)
