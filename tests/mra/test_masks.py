"""How the ops read a mask."""

import dataclasses
import math

import pytest
import torch

from hub_kernels import ops

from ..harness import assert_same_bits, on_side_stream
from .cases import random_case


def assert_same_with(case, mask):
    other = dataclasses.replace(case, mask=mask)
    assert_same_bits({"out": other(), "selection": other.selection()}, {"out": case(), "selection": case.selection()})


def test_masks_of_any_dtype(device):
    case = random_case(device, torch.float32, padding="scattered")
    strided = case.mask.T.contiguous().T
    for mask in (case.mask * 256, case.mask.byte() * 2, case.mask * -0.25, case.mask.half(), strided):
        assert_same_with(case, mask)


@pytest.mark.parametrize("hiding", [-1e4, -1e9, -math.inf, torch.finfo(torch.float32).min])
def test_additive_masks(device, dtype, hiding):
    for lengths in ([90, 33], [150, 33], [150, 0], [0, 0], [150, 150]):
        case = random_case(device, dtype, padding=torch.arange(150) < torch.tensor(lengths)[:, None])
        assert_same_with(case, torch.where(case.mask, 0.0, hiding).to(dtype))


def test_an_additive_mask_of_integers(device):
    case = random_case(device, torch.float32, padding="scattered")
    assert_same_with(case, torch.where(case.mask, 0, -10000))


def test_zeros_are_padding_beside_ones_and_in_integers(device):
    case = random_case(device, torch.float32, padding=torch.arange(150) < torch.tensor([[150], [0]]))
    assert_same_with(case, case.mask.float())
    assert not dataclasses.replace(case, mask=torch.zeros_like(case.mask, dtype=torch.long))().any()


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("values", "message"),
    [([1, -1e9], "no bias"), ([-0.5, -math.inf], "no bias"), ([0, math.nan], "NaN"), ([1, -10000], "both kinds")],
)
def test_other_masks_are_refused(device, values, message):
    case = dataclasses.replace(random_case(device, torch.float32), mask=torch.tensor(values).repeat(2, 75))
    for call in (case, case.selection):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.cpu_only
def test_a_mask_of_pairs_is_refused(device):
    for shape in ((2, 150, 150), (2, 1, 150, 150)):
        with pytest.raises(ValueError, match="no causal or block mask"):
            dataclasses.replace(random_case(device, torch.float32), mask=torch.ones(shape).tril())()


def test_an_additive_mask_compiles(device):
    torch.compiler.reset()
    function = torch.compile(ops.mra_attention, fullgraph=True, backend="aot_eager")
    case = random_case(device, torch.float32, padding="left")
    additive = dataclasses.replace(case, mask=torch.where(case.mask, 0.0, -1e9))
    assert torch.equal(additive(function), case())
    if device == "cpu":  # on a GPU, a failed assertion ends the context
        additive.mask[0, 0] = 1
        with pytest.raises(RuntimeError, match="no bias"):
            additive(function)


@pytest.mark.gpu
def test_an_additive_mask_waits_for_nothing(device):
    case = random_case(device, torch.float32, padding="left")
    additive, expected = dataclasses.replace(case, mask=torch.where(case.mask, 0.0, -1e9)), case()
    assert torch.equal(on_side_stream(additive, additive.mask), expected)
