"""Decoding: steps against the scan of the same tokens."""

import math

import pytest
import torch
import torch.nn.functional as F

from hub_kernels import ops

from ..harness import among_nans, assert_same_bits, poisoned_memory
from . import mimo_oracle
from .mimo_cases import OPTIONAL, STATE, assert_matches, decode, random_case, without

DTYPES = dict.fromkeys(("cpu", "cuda"), (torch.float32, torch.bfloat16, torch.float16))


def check_steps(case):
    with poisoned_memory():
        results = decode(case)
    expected = case.widened().outputs(mimo_oracle.mimo_scan)
    assert results["y"].dtype == case.tensors["x"].dtype
    assert_matches(case, {"y": results.pop("y")}, expected)
    assert_matches(case, results, expected, torch.float32)  # a step rounds nothing but y


def test_published_sizes(device, dtype):
    check_steps(random_case(device, dtype, length=4, width=64, rank=4, groups=1, states=128, angles=32, carried=True))


@pytest.mark.parametrize("pairing", ["split", "adjacent"])
def test_ranks(device, pairing):
    for rank in range(1, 9):
        check_steps(random_case(device, torch.float32, length=3, rank=rank, pairing=pairing, carried=True))


@pytest.mark.parametrize(
    ("width", "states", "angles", "pairing", "rank"),
    [(1, 2, 1, "split", 1), (33, 37, 17, "adjacent", 3), (130, 70, 35, "split", 2), (256, 256, 128, "adjacent", 8)],
)
def test_sizes(device, width, states, angles, pairing, rank):
    sizes = {"width": width, "states": states, "angles": angles, "rank": rank}
    check_steps(random_case(device, torch.float32, length=2, pairing=pairing, carried=True, **sizes))


def test_each_input_absent_and_present(device):
    for name in OPTIONAL:
        for present in (without(name, "w_z" if name == "z" else name), (name, "z" if name == "w_z" else name)):
            check_steps(random_case(device, torch.float32, length=2, present=present, carried=True))


def test_many_rows(device):
    batch = 300 if device == "cpu" else 70_000
    check_steps(random_case(device, batch=batch, length=1, heads=2, width=4, states=4, angles=2, rank=1, carried=True))


def test_mamba2_with_broadcast_inputs_and_only_the_matrix(device):
    case = random_case(device, torch.bfloat16, length=3, rank=1, present=("skip",), carried=True)
    case = case.replace(skip=case.tensors["skip"][:1].bfloat16().expand(4), dt=case.tensors["dt"][:1].expand(2, -1, -1))
    for name in ("phase", "k_prev", "x_prev"):
        del case.tensors[name]
    check_steps(case)


def test_any_dtype_and_stride(device):
    case = random_case(device, torch.float32, length=3, carried=True)
    for index, name in enumerate(name for name in case.tensors if name not in STATE):
        tensor = case.tensors[name].to(DTYPES[device][index % 3])
        case.tensors[name] = among_nans(tensor, offset=1, row_gap=3, step=2)
    check_steps(case)


@pytest.mark.parametrize(("width", "offset"), [(16, 0), (24, 1)])
def test_20_steps_after_a_prefill_leave_the_memory_around_alone(device, width, offset):
    case = random_case(device, length=33, heads=2, width=width, carried=True)
    sliced = {name: among_nans(case.tensors[name], offset=8, row_gap=40) for name in ("x", "z", "b", "c", "omega")}
    case = case.replace(**sliced)
    prefill, state = ops.mimo_scan(**case.tokens(slice(13)).arguments())
    buffers = [part.new_full((part.numel() + 128 + offset,), math.nan) for part in state]
    state = [one[64 + offset : -64].view_as(part).copy_(part) for one, part in zip(buffers, state, strict=True)]
    results = decode(case.tokens(slice(13, None)), state=state)
    assert_matches(case, results | {"y": torch.cat([prefill, results["y"]], 1)}, case.expected())
    assert all(buffer[: 64 + offset].isnan().all() and buffer[-64:].isnan().all() for buffer in buffers)


@pytest.mark.cpu_only
def test_same_bits_for_any_number_of_threads(device):
    case = random_case(device, batch=9, length=2, width=64, states=128, carried=True)
    first = decode(case)
    torch.set_num_threads(3)
    assert_same_bits(decode(case), first)


@pytest.mark.cpu_only
def test_a_backward_pass_through_a_step_fails(device):
    case = random_case(device, length=1, carried=True)
    expected = decode(case)
    case.tensors["w_o"].requires_grad_()
    results = decode(case)
    assert_same_bits(results, expected)
    with pytest.raises(RuntimeError, match="train with mimo_scan"):
        results["y"].sum().backward()


@pytest.mark.cpu_only
def test_a_step_never_spoils_the_gradient_of_a_scan(device):
    case = random_case(device, length=5, carried=True)

    def then_a_step(overwritten):
        def scan(**arguments):
            y, last = ops.mimo_scan(**arguments)
            result = y, [part.clone() for part in last]
            with torch.no_grad():
                decode(case, state=last if overwritten == "returned" else arguments["state"])
            return result

        return scan

    case.cotangents = {name: case.cotangents[name] for name in ("y", "last.state")}
    assert_same_bits(case.results(then_a_step("returned")), case.results())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        case.results(then_a_step("given"))


RATES = {"exp": torch.exp, "softplus": F.softplus, "heavy_tail": lambda a: torch.where(a >= 0, 1 + a, 1 / (1 - a))}


@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize("a_shape", [(5, 67), (67,)])
def test_step_sizes(kernel, device, rate, a_shape):
    torch.manual_seed(0)
    delta = among_nans(15 * torch.randn(5, 67, device=device).bfloat16(), offset=1, row_gap=3)
    bias, a = among_nans(torch.randn(67, device=device), step=2), 8 * torch.randn(a_shape, device=device).half()
    delta[0, 0] = a[..., 1] = torch.nan
    with poisoned_memory():
        got = kernel.step_sizes(delta, bias, a, rate, 0.1)
    dt = F.softplus(delta.double() + bias)
    expected = dt, -RATES[rate](a.double()).clamp_min(0.1) * dt
    torch.testing.assert_close([one.double() for one in got], list(expected), rtol=1e-5, atol=0, equal_nan=True)
    assert kernel.step_sizes(delta, bias.requires_grad_(), a, rate) is None
