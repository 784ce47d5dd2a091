"""NaN, infinities, and values at which simple formulas fail."""

import math

import pytest
import torch
import torch.nn.functional as F

from hub_kernels import ops

from .cases import OPS, PLAIN, assert_close, assert_matches, random_case

WIDTHS = (5, 64, 203)
TWO_BATCHES = {"cpu": 9001, "cuda": 70_001}  # a width that is summed in more than one part


def torch_layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


@pytest.mark.parametrize("op", OPS)
def test_ordinary_values(device, dtype, op):
    for width in (*WIDTHS, TWO_BATCHES[device]):
        case = random_case(op, device, dtype, 3, width)
        assert_matches(case, case.results())


@pytest.mark.parametrize("op", ["layer_norm", "softmax"])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_special_value_spoils_what_it_does_in_torch(device, dtype, op, value):
    for width in (*WIDTHS, TWO_BATCHES[device]):
        case = random_case(op, device, dtype, 7, width)
        x = case.inputs["x"]
        x[1, 0] = x[3, -1] = x[4, width // 2] = x[5] = value
        results = case.results()
        stock = case.with_tensors(torch.Tensor.float).results(torch_layer_norm if op == "layer_norm" else PLAIN[op])
        for name, got in results.items():
            assert torch.equal(got.isnan(), stock[name].isnan()), (name, width)
            assert not got.isinf().any(), (name, width)
        healthy = stock["out"][:, 0].isfinite()
        assert_close(results["out"][healthy], case.expected()["out"][healthy], floor=op == "layer_norm")


@pytest.mark.parametrize("op", ["layer_norm", "softmax"])
def test_an_infinite_gradient_stays_in_its_row_and_column(device, dtype, op):
    """Loss scaling relies on seeing it."""
    for width in (64, 203):
        case = random_case(op, device, dtype, 3, width)
        case.grad_out[1, 2] = math.inf
        results = case.results()
        assert (~results["x"].isfinite()).sum(1).tolist() == [0, width, 0]
        for name in results.keys() & {"weight", "bias"}:
            assert (~results[name].isfinite()).nonzero().tolist() == [[2]]


def test_relu_of_every_kind_of_value(device, dtype, kernel):
    bits = torch.arange(-(2**15), 2**15, device=device).short()
    x = bits.view(torch.bfloat16 if dtype == torch.float32 else dtype).to(dtype).requires_grad_()
    grad_out = torch.tensor([1.5, math.nan, math.inf], device=device, dtype=dtype).repeat(2**15)[: len(x)]
    got, expected = ([out, *torch.autograd.grad(out, x, grad_out)] for out in (ops.relu(x), torch.relu(x)))
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    bare = [ops.relu(x.detach()), kernel._ops.ops.relu_backward(grad_out, got[0].detach())]
    torch.testing.assert_close(bare, expected, rtol=0, atol=0, equal_nan=True)


def test_softmax_with_masks_and_huge_logits(device, dtype):
    info = torch.finfo(dtype)
    for width in (*WIDTHS, TWO_BATCHES[device]):
        case = random_case("softmax", device, dtype, 7, width)
        x = case.inputs["x"]
        x[0, :-1] = x[1, 1:] = -math.inf
        x[2] = x[3, ::2] = info.min
        x[4] += 30_000
        x[5, 1], x[5, 2] = info.max, info.min
        x[6] = torch.linspace(-60, 0, width)
        results = case.results()
        assert_matches(case, results)
        assert not results["out"][x == -math.inf].any()
        assert not results["x"][x == -math.inf].any()


def test_layer_norm_of_constant_rows_is_the_bias(device, dtype):
    for width in (*WIDTHS, TWO_BATCHES[device]):
        case = random_case("layer_norm", device, dtype, 4, width)
        case.inputs["x"][:] = torch.tensor([[0], [0.1], [-1234.567], [60_000]])
        assert torch.equal(case(), case.inputs["bias"].expand(4, width))


def test_layer_norm_with_an_offset_or_an_outlier(device):
    for width in (*WIDTHS[1:], TWO_BATCHES[device]):
        case = random_case("layer_norm", device, torch.float32, 3, width)
        case.inputs["x"][0, 0] = case.inputs["x"][1, -1] = 1e4
        assert_matches(case, case.results())
        # fp32 holds this mean to 5e-4, while a mean of squares would lose the variance altogether.
        case.inputs["x"] += 1e4
        assert_close(case(), case.expected()["out"], floor=1, noise=2e-3)


def test_layer_norm_of_a_row_whose_start_is_unlike_the_rest(device, dtype):
    case = random_case("layer_norm", device, dtype, 3, 4096)
    case.inputs["x"][:, :256] += 1000
    assert_matches(case, case.results())


def test_eps(device, dtype):
    x = (random_case("relu", device, torch.float32, 3, 40).inputs["x"] / 300).to(dtype)
    for eps in (0, 1e-12, 1e-5, 0.5):
        assert_close(ops.layer_norm(x, eps=eps), PLAIN["layer_norm"](x.double(), eps=eps), floor=1)


@pytest.mark.parametrize("op", OPS)
def test_a_wrong_result_is_noticed(device, op):
    case = random_case(op, device, torch.bfloat16, 7, 203)
    results = case.results()
    for name, result in results.items():
        with pytest.raises(AssertionError, match=f"^{name} of"):
            assert_matches(case, results | {name: torch.zeros_like(result)})
