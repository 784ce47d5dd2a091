"""`sink_attention` against its definition in float64, gradients too."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hub_kernels import ops
from hub_kernels.verification import compare, largest_error, tensors_in

from ..harness import among_nans, poisoned_memory, reference_package
from .cases import CASES, assert_right, example, oracle


@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients(device, dtype, case):
    options = CASES[case]
    if device == "cpu":
        options = {"size": 8} | options
    with poisoned_memory():
        assert_right(example(device, dtype, **options))


@pytest.mark.parametrize("case", CASES)
def test_the_reference(case):
    call = example("cpu", torch.float64, **CASES[case] | {"size": 4})
    compare(call, reference_package("attention").sink_attention, oracle)


@pytest.mark.parametrize("layout", [{"offset": 1}, {"row_gap": 3}, {"row_gap": 8}, {"step": 2}])
def test_views(device, dtype, layout):
    call = example(device, dtype, queries=40, keys=50, size=16)
    views = call.map(lambda tensor: among_nans(tensor, **layout))
    largest_error("result", views.call(ops.sink_attention), call.widened().call(oracle))
    largest_error("gradient", views.gradients(ops.sink_attention), call.widened().gradients(oracle))


def test_expanded_operands_and_gradient(device, dtype):
    call = example(device, dtype, queries=40, keys=40, size=16).map(lambda x: x[:1].expand(x.shape))
    ones = torch.ones((), device=device, dtype=dtype).expand(call.args[0].shape)
    expected = call.widened().gradients(oracle, [ones.double()])
    largest_error("gradient", call.gradients(ops.sink_attention, [ones]), expected)


@pytest.mark.parametrize("sinks_dtype", [torch.float32, torch.bfloat16])
def test_extreme_sinks(device, dtype, sinks_dtype):
    call = example(device, dtype, queries=40, keys=40, size=16, masked=True, sinks=False)
    sinks = torch.tensor([-math.inf, -200, 1, 200], device=device, dtype=sinks_dtype)
    assert_right(type(call)(call.op, (*call.args, sinks), call.kwargs))


def test_the_result_is_laid_out_by_tokens(device, dtype):
    for options in ({}, {"masked": True}, {"value_size": 8}, {"bounds": [0, 4, 27]}):
        (out,) = example(device, dtype, queries=9, keys=9, **options).call(ops.sink_attention)
        assert out.transpose(1, 2).is_contiguous() and out.dtype == dtype


@pytest.mark.parametrize("empty", ["queries", "keys"])
def test_nothing_to_attend(device, fallbacks, empty):
    call = example(device, torch.float32, **{"queries": 3, "keys": 3, empty: 0})
    (out,) = call.call(ops.sink_attention)
    assert out.shape == call.args[0].shape and not out.any() and not fallbacks
    assert not any(gradient.any() for gradient in call.gradients(ops.sink_attention))


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))
        self.elements = max(self.elements, *(tensor.numel() for tensor in tensors_in(results)), 0)
        return results


@pytest.mark.parametrize("masked", [False, True])
def test_no_tensor_grows_faster_than_the_length(device, masked):
    sizes = []
    for length in (512, 1024):
        with Largest() as largest:
            example(device, torch.float32, queries=length, keys=length, size=4, masked=masked).gradients(
                ops.sink_attention
            )
        sizes.append(largest.elements)
    assert sizes[1] <= 2 * sizes[0]


def test_any_boundaries_become_valid_ones(kernel, device):
    torch.manual_seed(0)
    for count in range(2, 30):
        wild = torch.randint(-20, 70, (count,), device=device) * (1 if count % 4 else 2**33)
        bounds = kernel.scores.valid_bounds(wild, 50)
        assert len(bounds) == count and bounds[0] == 0 and bounds[-1] == 50 and bounds.diff().min() >= 0
        assert torch.equal(kernel.scores.valid_bounds(bounds, 50), bounds)


@pytest.mark.gpu
def test_bad_boundaries_stay_in_bounds(device, dtype):
    sizes = {"queries": 40, "keys": 40}
    wild, tame = (example(device, dtype, bounds=b, **sizes) for b in ([5, -3, 90, 20, 2**40, 7], [0, 0, 90, 120]))
    with poisoned_memory():
        largest_error("gradient", wild.gradients(ops.sink_attention), tame.widened().gradients(oracle))
    (out,) = example(device, dtype, bounds=[0, 90, 120], max_seqlen=89, **sizes).call(ops.sink_attention)
    assert out.isnan().any(-1).all()


@pytest.mark.gpu
def test_the_same_bits_on_request(device):
    call = example(device, torch.bfloat16, queries=2048, keys=2048)
    torch.use_deterministic_algorithms(True)
    try:
        first, *others = (call.gradients(ops.sink_attention) for _ in range(4))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(all(map(torch.equal, first, other)) for other in others)
    assert all(map(torch.equal, first[1:], call.gradients(ops.sink_attention)[1:]))
