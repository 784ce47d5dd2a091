"""Where the row ops follow torch's own, and where they leave the work to them."""

import pytest
import torch
import torch.nn.functional as F

import hub_kernels
from hub_kernels import ops

from ..harness import assert_same_bits, reference_package
from .cases import OPS, assert_close, assert_matches, random_case


@pytest.mark.parametrize("parameter_dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_the_dtypes_of_torch(device, parameter_dtype):
    case = random_case("layer_norm", device, torch.bfloat16, 5, 48)
    x = case.inputs["x"].requires_grad_()
    weight, bias = (case.inputs[name].to(parameter_dtype).requires_grad_() for name in ("weight", "bias"))
    with torch.autocast(device, torch.bfloat16):
        got = [ops.layer_norm(x, weight, bias), ops.softmax(x), ops.relu(x), ops.matmul(x, weight)]
        stock = [F.layer_norm(x, (48,), weight, bias), x.softmax(-1), x.relu(), x @ weight]
    assert [out.dtype for out in got] == [out.dtype for out in stock]
    expected = case.expected()
    assert_close(got[0].detach(), expected["out"], floor=1)
    assert_close(got[1].detach(), x.detach().double().softmax(-1))
    grads = torch.autograd.grad(got[0], (x, weight, bias), case.grad_out.to(got[0].dtype))
    for name, grad in zip(case.inputs, grads, strict=True):
        assert_close(grad, expected[name], name, floor=5)


def test_a_layer_norm_may_be_changed_in_place(device):
    case = random_case("layer_norm", device, torch.float32, 3, 20)
    got = case.results(lambda **inputs: ops.layer_norm(**inputs).mul_(2))
    assert_same_bits(got, {name: 2 * one for name, one in case.results().items()})


def test_matmul_is_torchs(device, dtype):
    a, b = (random_case("relu", device, dtype, *shape).inputs["x"].requires_grad_() for shape in ((2, 5, 7), (7, 3)))
    products = (torch.matmul, ops.matmul, hub_kernels.get_kernel("rowwise", device=device).matmul)
    expected, *others = ([out, *torch.autograd.grad(out.sum(), (a, b))] for out in (one(a, b) for one in products))
    torch.testing.assert_close(others, [expected, expected], rtol=0, atol=0)


def test_compile_a_relu_that_is_left_to_torch():
    torch.compiler.reset()
    function = torch.compile(ops.relu, fullgraph=True, backend="aot_eager")
    for length in (20, 30, 40):
        case = random_case("relu", "cpu", torch.float32, length, 8)
        with torch.compiler.set_stance("fail_on_recompile" if length == 40 else "default"):
            assert_matches(case, case.results(function))


@pytest.mark.parametrize(
    ("count", "dtype", "trained", "stock"),
    [
        (2**21 - 1, torch.float32, True, True),
        (2**21, torch.float32, True, False),
        (2**23 - 1, torch.float32, False, True),
        (2**23, torch.float32, False, False),
        (9, torch.half, False, False),
    ],
)
def test_small_fp32_relu_on_the_cpu_is_torchs(count, dtype, trained, stock):
    x = torch.ones(count, dtype=dtype, requires_grad=trained)
    with torch.autograd.profiler.profile(use_kineto=False) as profile:
        ops.relu(x)
    assert any(event.name == "aten::relu" for event in profile.function_events) == stock


@pytest.mark.parametrize("op", OPS)
def test_float64_runs_in_plain_pytorch(device, fallbacks, op):
    case = random_case(op, device, torch.float64, 3, 10)
    assert_matches(case, case.results(), noise=1e-12)
    assert fallbacks == [
        f"{op}: the {device} kernels take float32, bfloat16 or float16, got torch.float64; cast the model"
    ]


@pytest.mark.cpu_only
def test_other_kinds_of_tensor_run_in_plain_pytorch(device, fallbacks):
    x = torch.tensor([[-1.0, 2.0], [3.0, -4.0]])
    assert ops.relu(x.long()).tolist() == ops.relu(x.to_sparse()).to_dense().tolist() == [[0, 2], [3, 0]]
    nested = torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged)
    torch.testing.assert_close(ops.layer_norm(nested).unbind()[0], ops.layer_norm(x))
    assert len(fallbacks) == 3


@pytest.mark.parametrize("op", OPS)
def test_a_build_that_is_only_the_reference(op, recwarn):
    case = random_case(op, "cpu", torch.float32, 5, 37)
    assert_matches(case, case.results(getattr(reference_package("rowwise"), op)))
    assert not recwarn
