"""torch.compile, the fake ops, autocast, higher derivatives, CUDA graphs and streams."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import hub_kernels
from hub_kernels import ops

from ..harness import assert_same_bits, captured, on_side_stream, run_python
from .cases import OPS, PLAIN, assert_close, assert_matches, random_case


def chain(x, weight, bias):
    return ops.softmax(ops.relu(ops.layer_norm(ops.layer_norm(x), weight, bias)))


def plain_chain(x, weight, bias):
    return PLAIN["layer_norm"](PLAIN["layer_norm"](x), weight, bias).relu().softmax(-1)


def test_compile_with_changing_lengths(device):
    torch.compiler.reset()
    function = torch.compile(chain, fullgraph=True, backend="aot_eager")
    for length in (20, 30, 40):
        case = random_case("layer_norm", device, torch.bfloat16, 2, length, length + 4)
        # The second length makes the graph dynamic, and the third must reuse it.
        with torch.compiler.set_stance("fail_on_recompile" if length == 40 else "default"):
            got = {"inference": case(function), **case.results(function)}
        assert_same_bits(got, {"inference": case(chain), **case.results(chain)})


def test_compile_with_one_tensor_as_weight_and_bias(device):
    def tied(x, weight):
        return ops.layer_norm(x, weight, weight)

    case = random_case("layer_norm", device, torch.float32, 3, 8)
    del case.inputs["bias"]
    assert_same_bits(case.results(torch.compile(tied, fullgraph=True, backend="eager")), case.results(tied))


@pytest.mark.slow
@pytest.mark.gpu  # on the CPU, Inductor first spends 20 s probing the C++ compiler
def test_inductor(device):
    torch.compiler.reset()
    case = random_case("layer_norm", device, torch.bfloat16, 50, 768)
    assert_same_bits(case.results(torch.compile(chain, fullgraph=True)), case.results(chain))


def test_fakes_match_the_ops(device, kernel):
    native = kernel._ops.ops
    x, weight = torch.randn(2, 8, 3, device=device).mT, torch.randn(8, device=device)
    _, moments = native.layer_norm_with_moments(x, weight, None, 1e-5)
    calls = {
        "layer_norm": (x, None, None, 1e-5),
        "layer_norm_with_moments": (x, weight, weight, 1e-5),
        "layer_norm_input_grad": (x, x, moments, None),
        "layer_norm_backward": (x, x, moments, weight),
        **dict.fromkeys(("softmax", "relu"), (x,)),
        **dict.fromkeys(("softmax_backward", "relu_backward"), (x, x)),
    }
    if device == "cpu":
        calls |= {"relu_with_mask": (x,), "relu_backward_by_mask": (x, native.relu_with_mask(x)[1])}
    for name, arguments in calls.items():
        report = torch.library.opcheck(getattr(native, name).default, arguments, test_utils="test_faketensor")
        assert report == {"test_faketensor": "SUCCESS"}, name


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


def test_second_derivatives(device, fallbacks):
    def penalised(function, case):
        leaves = [tensor.detach().requires_grad_() for tensor in case.inputs.values()]
        grads = torch.autograd.grad(function(*leaves), leaves, case.grad_out, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)

    case = random_case("layer_norm", device, torch.float32, 2, 3, 20)
    expected = penalised(plain_chain, case.with_tensors(torch.Tensor.double))
    for got, wanted in zip(penalised(chain, case), expected, strict=True):
        assert_close(got, wanted, floor=wanted.abs().max())
    assert {reason.split("'")[0] for reason in fallbacks} == set(OPS)


def test_transforms_run_in_plain_pytorch(device, fallbacks):
    x, weight, bias = random_case("layer_norm", device, torch.float32, 3, 20).inputs.values()

    def transformed(function):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.flip(0)), weight, bias)).tangent
        return tangent, torch.func.vmap(torch.func.grad(lambda row: function(row, weight, bias)[0]))(x)

    torch.testing.assert_close(transformed(chain), transformed(plain_chain))
    assert len(fallbacks) == 8


def test_a_layer_norm_may_be_changed_in_place(device):
    case = random_case("layer_norm", device, torch.float32, 3, 20)
    got = case.results(lambda **inputs: ops.layer_norm(**inputs).mul_(2))
    assert_same_bits(got, {name: 2 * one for name, one in case.results().items()})


def test_matmul_is_torchs(device, dtype):
    a, b = (random_case("relu", device, dtype, *shape).inputs["x"].requires_grad_() for shape in ((2, 5, 7), (7, 3)))
    products = (torch.matmul, ops.matmul, hub_kernels.get_kernel("rowwise", device=device).matmul)
    expected, *others = ([out, *torch.autograd.grad(out.sum(), (a, b))] for out in (one(a, b) for one in products))
    torch.testing.assert_close(others, [expected, expected], rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [768, 1001, 16384])
def test_cuda_graph(device, width):
    case = random_case("layer_norm", device, torch.bfloat16, 300, width)
    graph, results = captured(lambda: case.results(chain))
    case.inputs["x"].normal_()
    graph.replay()
    assert_same_bits(results, case.results(chain))


@pytest.mark.gpu
def test_side_stream(device):
    case = random_case("layer_norm", device, torch.bfloat16, 300, 768)
    expected = case.results(chain)
    assert_same_bits(on_side_stream(lambda: case.results(chain), case.inputs["x"]), expected)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("op", OPS)
def test_tensors_on_another_gpu(device, op):
    case = random_case(op, "cuda:1", torch.bfloat16, 300, 768)
    assert_matches(case, case.results())
    assert torch.cuda.current_device() == 0


@pytest.mark.slow
@pytest.mark.cpu_only
def test_first_call_is_compiled(device):
    script = """
import torch, hub_kernels
from tests.rowwise.cases import assert_matches, random_case
case = random_case("relu", "cpu", torch.bfloat16, 5, 37)
assert_matches(case, case.results(torch.compile(hub_kernels.ops.relu, fullgraph=True, backend="eager")))
print(*(record.name for record in hub_kernels.loaded()))
"""
    assert run_python("-c", script) == "rowwise\n"


def test_compile_a_relu_that_is_left_to_torch():
    torch.compiler.reset()
    function = torch.compile(ops.relu, fullgraph=True, backend="aot_eager")
    for length in (20, 30, 40):
        case = random_case("relu", "cpu", torch.float32, length, 8)
        with torch.compiler.set_stance("fail_on_recompile" if length == 40 else "default"):
            assert_matches(case, case.results(function))
