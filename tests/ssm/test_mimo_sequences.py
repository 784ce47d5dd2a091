"""Carried state, packed sequences and empty inputs."""

import dataclasses
import itertools

import pytest
import torch

from hub_kernels import ops

from ..harness import assert_same_bits, poisoned_memory
from .mimo_cases import BOUNDS, PER_TOKEN, STATE, assert_matches, check, packed_case, random_case, without


def in_pieces(*cuts):
    def scan(state=None, return_state=False, **arguments):
        pieces = []
        for begin, end in itertools.pairwise((0, *cuts, None)):
            tokens = {name: arguments[name][:, begin:end] for name in PER_TOKEN if name in arguments}
            piece, state = ops.mimo_scan(**arguments | tokens, state=state, return_state=True)
            pieces.append(piece)
        return torch.cat(pieces, 1), state

    return scan


@pytest.mark.parametrize("pairing", ["split", "adjacent"])
def test_13_tokens_then_none_then_8(device, pairing):
    case = random_case(device, length=21, carried=True, pairing=pairing)
    assert_matches(case, case.results(in_pieces(13, 13)), case.expected())


@pytest.mark.parametrize("used", ["y", "last.phase", "last.state", "last.k_prev"])
def test_gradient_of_one_result_alone(device, used):
    case = random_case(device, length=30, carried=True)
    check(dataclasses.replace(case, cotangents={used: case.cotangents[used]}))


def test_state_given_or_returned_alone(device):
    case = random_case(device, length=30, carried=True)
    check(dataclasses.replace(case, cotangents={"y": case.cotangents["y"]}, options={}))
    check(dataclasses.replace(case, tensors={name: one for name, one in case.tensors.items() if name not in STATE}))


def test_mamba2_carries_only_the_matrix(device):
    case = random_case(device, length=30, rank=1, present=("skip",), carried=True)
    for name in ("phase", "k_prev", "x_prev"):
        del case.tensors[name]
    check(case)


def test_zero_state_is_no_state(device, kernel):
    arguments = random_case(device).arguments()
    for make in (ops.mimo_state, kernel.mimo_state):
        state = make(2, 4, 16, 32, rank=2, angles=8, device=device)
        assert torch.equal(ops.mimo_scan(**arguments, state=state), ops.mimo_scan(**arguments))


@pytest.mark.parametrize(("length", "present"), [(1, ()), (0, ()), (9, without())])
def test_returned_state_has_its_own_memory(device, length, present):
    case = random_case(device, batch=1, length=length, rank=1, groups=4, present=present, carried=True)
    before = {name: tensor.clone() for name, tensor in case.tensors.items()}
    _, state = ops.mimo_scan(**case.arguments())
    assert isinstance(state, ops.MimoState)
    for part in state:
        assert (part.dtype, part.is_contiguous()) == (torch.float32, True)
        assert part.untyped_storage().nbytes() == 4 * part.numel()
        part.fill_(7)
    assert_same_bits(case.tensors, before)


@pytest.mark.parametrize("name", BOUNDS)
def test_packed(device, name):
    case = packed_case(device, name)
    with poisoned_memory():
        results = check(case)
    unused = torch.arange(BOUNDS[name][0], device=device) >= case.options["cu_seqlens"][..., -1:].view(-1, 1)
    for name in ("y", *PER_TOKEN):
        assert not results[name][unused].any(), name


@pytest.mark.parametrize(("rank", "present"), [(1, ()), (4, without())], ids=["mamba2", "mamba3"])
def test_packed_across_checkpoints(device, rank, present):
    bounds = [0, 255, 256, 1024, 1025, 2300]
    case = random_case(device, batch=1, length=2400, heads=2, rank=rank, present=present, bounds=bounds)
    case.options["cu_seqlens"] = case.options["cu_seqlens"].long()
    check(case)


def test_no_gradient_crosses_a_boundary(device):
    case = random_case(device, batch=1, length=91, bounds=[0, 13, 83, 91])
    case.cotangents["y"][:, :83] = 0
    results = case.results()
    for name in ("x", "b", "c", "z", "trap"):
        assert not results[name][:, :83].any(), name
        assert results[name][:, 83:].any(), name


@pytest.mark.gpu
def test_wild_boundaries_stay_in_bounds(device):
    case = random_case(device, batch=1, bounds=[5, -9, 2**31 - 1, 30, 10**6], carried=True)
    assert all(result.isfinite().all() for result in case.results().values())


@pytest.mark.parametrize(("batch", "length"), [(2, 0), (0, 5)])
def test_no_tokens(device, batch, length):
    case = random_case(device, batch=batch, length=length, carried=True)
    results = case.results()
    assert results["y"].shape == (batch, length, 4, 16)
    for name in STATE:
        assert torch.equal(results[f"last.{name}"], case.tensors[name])
        assert torch.equal(results[name], case.cotangents[f"last.{name}"])
    assert not results["w_x"].any()
    _, state = ops.mimo_scan(**random_case(device, batch=batch, length=length).arguments(), return_state=True)
    assert_same_bits(state._asdict(), ops.mimo_state(batch, 4, 16, 32, rank=2, angles=8, device=device)._asdict())
