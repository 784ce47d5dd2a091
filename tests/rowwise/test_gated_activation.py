"""The gated activations of dense MLPs."""

import pytest
import torch

from hub_kernels.ops import ClampedGate

from .decoder_cases import check, gate_case
from .formulas import ACTIVATIONS

CLAMPED = [ClampedGate(3.0), ClampedGate(2.5, 1.702, 1.0), ClampedGate(1.5, 0.5, -0.5, clamp_output=True)]


@pytest.mark.parametrize("activation", [*ACTIVATIONS, *CLAMPED], ids=str)
def test_activations(device, dtype, activation):
    for width in (203, 256):
        for joined in (False, True):
            check(gate_case(device, dtype, 11, width, joined=joined, activation=activation))


@pytest.mark.parametrize("joined", [False, True])
def test_widths(device, dtype, joined):
    """At a width of 4, joined rows of 16 bits are aligned and their second halves are not."""
    on_gpu = [(1031, 4096), (1031, 1001)] if device == "cuda" else []
    for shape in [(1,), (3, 1), (5, 4), (300, 8), (2, 3, 5, 17), (9, 2056), (2, 70_003), *on_gpu]:
        results = check(gate_case(device, dtype, *shape, joined=joined))
        assert all(result.is_contiguous() for result in results.values())


def test_halves_of_one_tensor_and_interleaved_columns(device, dtype):
    for width in (37, 96):
        case = gate_case(device, dtype, 2, 5, width, joined=True)
        both = case.tensors["gate"]
        check(case.given(gate=both[..., width:], up=both[..., :width]))
        check(case.given(gate=both[..., ::2], up=both[..., 1::2]))


@pytest.mark.parametrize("activation", [*ACTIVATIONS, *CLAMPED], ids=str)
def test_kinks_and_far_tails(device, dtype, activation):
    """The slope at a kink is the one that torch takes."""
    values = torch.tensor([0, 1.5, 2.5, 3, 6, 20, 50], device=device, dtype=dtype)
    gate, up = torch.meshgrid(
        torch.cat([values, -values, -200 * values]), torch.cat([values[:4], -values[:4]]), indexing="ij"
    )
    check(gate_case(device, dtype, 1, activation=activation).given(gate=gate, up=up))


@pytest.mark.parametrize("frozen", ["gate", "up"])
def test_a_frozen_operand(device, dtype, frozen):
    check(gate_case(device, dtype, 5, 40).but(frozen=(frozen,)))
