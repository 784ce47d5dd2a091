"""A NaN or an infinity stays in its packed sequence, and shows there."""

import dataclasses
import math

import pytest
import torch

from hub_kernels import ops

from ..harness import among_nans, assert_same_bits, poisoned_memory
from . import mimo_oracle
from .mimo_cases import PER_TOKEN, STATE, assert_matches, decode, random_case, reference

# The first row has three sequences and an unused end, all within one chunk. The second has no token.
BOUNDS, LENGTH = [[0, 3, 3, 8, 11], [0, 0, 0, 0, 0]], 13
SEQUENCES = (slice(0, 3), slice(3, 8), slice(8, 11))
LAST = tuple(f"last.{name}" for name in STATE)
FAULTS = {"nan": math.nan, "inf": math.inf, "-inf": -math.inf}


@pytest.fixture(params=["native", "reference"])
def scan(request, device):
    return ops.mimo_scan if request.param == "native" else reference().mimo_scan


def small_case(device, dtype=None, **options):
    return random_case(device, dtype, length=LENGTH, bounds=BOUNDS, carried=True, **options)


def poison(case, name, index, value):
    """Sets the last element under the index, in an input or, for "y" and "last.NAME", in an incoming gradient."""
    field = "tensors" if name in case.tensors else "cotangents"
    tensor = getattr(case, field)[name].clone()
    tensor[(*index, *[-1] * (tensor.dim() - len(index)))] = value
    return dataclasses.replace(case, **{field: getattr(case, field) | {name: tensor}})


def check_isolated(case, scan, tokens):
    """Each value is right or lost. Only those of the first row's `tokens`, their states and parameters may be lost."""
    with poisoned_memory():
        results = case.results(scan)
    expected = case.widened().results(mimo_oracle.mimo_scan)
    for later in SEQUENCES[1:]:  # There is no state to decay yet, so this is zero whatever follows.
        expected["log_decay"][0, later.start] = 0
    for name, got in results.items():
        lost = ~got.isfinite()
        assert (lost | expected[name].isfinite()).all(), f"{name} hides the fault"
        if name in ("y", *PER_TOKEN):
            lost[0, tokens] = False
        elif name not in (*STATE, *LAST):
            continue
        elif tokens == SEQUENCES[0 if name in STATE else -1]:
            lost[0] = False
        assert not lost.any(), f"the fault has leaked into {name}"

    def where_finite(values):
        return {name: torch.where(got.isfinite(), values[name], 0) for name, got in results.items()}

    finite = case.replace(**{name: one.nan_to_num(0, 0, 0) for name, one in case.tensors.items()})
    assert_matches(finite, where_finite(results), where_finite(expected))
    return results, expected


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", [*PER_TOKEN, "y"])
def test_fault_in_a_token(device, scan, name, fault):
    for token in (3, 5) if fault == "nan" else (7,):  # the first, a middle and the last of their sequence
        case = poison(small_case(device), name, (0, token), FAULTS[fault])
        results, expected = check_isolated(case, scan, SEQUENCES[1])
        assert torch.equal(results["y"].isfinite().all(-1), expected["y"].isfinite().all(-1))


@pytest.mark.parametrize(("token", "sequence"), [(0, 0), (10, 2)])
@pytest.mark.parametrize("name", ["b", "c", "dt", "omega", "y"])
def test_fault_next_to_a_state(device, scan, name, token, sequence):
    check_isolated(poison(small_case(device), name, (0, token), math.nan), scan, SEQUENCES[sequence])


@pytest.mark.parametrize("name", [*STATE, *LAST])
def test_fault_in_a_state(device, scan, name):
    case = poison(small_case(device), name, (0,), math.nan)
    check_isolated(case, scan, SEQUENCES[0 if name in STATE else 2])


@pytest.mark.parametrize("garbage", [math.nan, -math.inf, "largest"])
def test_unused_positions_reach_nothing(device, dtype, scan, garbage):
    case = small_case(device, dtype)
    clean = case.results(scan)
    for tensor in (case.cotangents["y"], *map(case.tensors.get, PER_TOKEN)):
        tensor[0, 11:] = tensor[1] = torch.finfo(tensor.dtype).max if garbage == "largest" else garbage
    assert_same_bits(case.results(scan), clean)


@pytest.mark.parametrize(
    "sizes",
    [
        {"rank": 1, "groups": 1, "present": ("skip",), "width": 64, "states": 128},
        {"rank": 3, "width": 5, "states": 7, "angles": 3, "pairing": "adjacent"},
        {"rank": 1, "width": 72, "states": 136, "present": ("z", "trap")},
    ],
    ids=["mamba2", "padded", "in parts"],
)
def test_other_sizes(device, dtype, sizes):
    case = poison(small_case(device, dtype, heads=2, **sizes), "x", (0, 4), math.inf)
    check_isolated(poison(case, "b", (0, 6), math.nan), ops.mimo_scan, SEQUENCES[1])


def test_strided_and_expanded_inputs(device, dtype):
    case = poison(small_case(device, dtype), "omega", (0, 6), math.nan)
    case = poison(poison(case, "c", (0, 4), math.inf), "z", (0, 3), math.nan)
    views = {name: among_nans(case.tensors[name], offset=offset, row_gap=8) for offset, name in enumerate("xzbc")}
    views["omega"] = case.tensors["omega"][:, :, -1:].expand(-1, -1, 4, -1)
    check_isolated(case.replace(**views), ops.mimo_scan, SEQUENCES[1])


@pytest.mark.parametrize("name", ["x", "y"])
def test_mamba3_across_checkpoints(device, name):
    sizes = {"batch": 1, "length": 600, "heads": 2, "groups": 1, "rank": 4, "width": 64, "states": 128, "angles": 32}
    present = ("trap", "omega", "z", "b_bias", "c_bias", "w_x", "w_z", "w_o", "skip")
    case = random_case(device, **sizes, present=present, carried=True, bounds=[0, 70, 290, 590])
    clean, results = case.results(), poison(case, name, (0, 100), math.nan).results()
    for key in ("y", "x", "z", "b", "c"):
        spoiled = ~results[key].isfinite().flatten(2).all(2)[0]
        reached = range(70, 290) if key != "y" else range(100, 290) if name == "x" else []
        assert spoiled.nonzero()[:, 0].tolist() == list(reached), key
        assert torch.equal(results[key][:, ~spoiled], clean[key][:, ~spoiled]), key
    assert torch.equal(results["last.state"], clean["last.state"])


def test_a_backward_pass_leaves_no_fault_for_the_next(device, scan):
    case = random_case(device, batch=1, length=LENGTH, bounds=BOUNDS[0])
    x = case.tensors["x"].requires_grad_()
    y = scan(**case.arguments())
    assert torch.autograd.grad(y, x, torch.full_like(y, math.nan), retain_graph=True)[0][:, :11].isnan().all()
    assert torch.autograd.grad(y, x, torch.ones_like(y))[0].isfinite().all()


def test_compiled(device, scan):
    backend = "inductor" if device == "cuda" else "aot_eager"  # Inductor is slow to compile for the CPU
    case = poison(poison(small_case(device), "x", (0, 5), math.nan), "y", (0, 3, 0), math.inf)
    check_isolated(case, torch.compile(scan, fullgraph=True, backend=backend), SEQUENCES[1])


def test_second_derivatives(device, fallbacks):
    case = poison(random_case(device, batch=1, length=LENGTH, bounds=BOUNDS[0]), "b", (0, 5), math.nan)
    x = case.tensors["x"].requires_grad_()
    (grad,) = torch.autograd.grad(case.outputs()["y"].square().sum(), x, create_graph=True)
    for derivative in (grad, *torch.autograd.grad(grad, x, torch.ones_like(grad))):
        assert (~derivative.isfinite()).flatten(2).any(2)[0].nonzero()[:, 0].tolist() == [3, 4, 5, 6, 7]


@pytest.mark.parametrize("name", ["omega", "phase"])
def test_a_nan_angle_shows_without_packing(device, name):
    case = poison(random_case(device, length=6, carried=True), name, (0, 2), math.nan)
    expected = case.widened().outputs(mimo_oracle.mimo_scan)
    for results in (case.outputs(), decode(case)):
        assert results["y"][expected["y"].isnan()].isnan().all()
        assert torch.equal(results["last.phase"].isnan(), expected["last.phase"].isnan())
