"""The reference against the oracle. Long cases of the other tests rely on it."""

import pytest
import torch

from . import mimo_oracle
from .mimo_cases import BOUNDS, OPTIONAL, assert_matches, decode, packed_case, random_case, reference


def check_reference(case):
    assert_matches(case, case.results(reference().mimo_scan), case.widened().results(mimo_oracle.mimo_scan))


@pytest.mark.parametrize(
    ("rank", "length", "pairing", "present"),
    [(1, 200, "adjacent", OPTIONAL), (4, 49, "split", OPTIONAL), (3, 43, "split", ("z",)), (9, 1, "adjacent", ())],
)
def test_scan_and_step(rank, length, pairing, present):
    case = random_case("cpu", torch.float64, rank=rank, length=length, pairing=pairing, present=present, carried=True)
    check_reference(case)
    assert_matches(case, decode(case, reference().mimo_step), case.outputs(mimo_oracle.mimo_scan))


@pytest.mark.parametrize("name", BOUNDS)
def test_packed(name):
    check_reference(packed_case("cpu", name, torch.float64))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_strong_decay(dtype):
    case = random_case("cpu", dtype, carried=True)
    log_decay = case.tensors["log_decay"]
    log_decay[..., 0], log_decay[:, ::7, 1], log_decay[:, 3::20, 2] = -1e4, -300, -torch.inf
    check_reference(case)


def test_float32_keeps_the_phase_of_a_long_sequence():
    case = random_case("cpu", batch=1, length=20_000, heads=1, groups=1, rank=1, present=("omega",), carried=True)
    case.tensors["omega"].abs_()
    assert_matches(case, case.outputs(reference().mimo_scan), case.widened().outputs(reference().mimo_scan))


def test_memory_is_linear_in_length():
    def saved(length):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda one: sizes.append(one.numel()) or one, lambda one: one):
            random_case("cpu", length=length).results(reference().mimo_scan)
        return sum(sizes)

    assert saved(1024) <= 8 * saved(128)


def test_meta_tensors():
    case = random_case("cpu", batch=1, carried=True, bounds=[0, 9, 70])
    case = case.replace(**{name: tensor.to("meta") for name, tensor in case.tensors.items()})
    case.options["cu_seqlens"] = case.options["cu_seqlens"].to("meta")
    outputs = case.outputs(reference().mimo_scan)
    assert [one.shape for one in outputs.values()] == [one.shape for one in case.cotangents.values()]
