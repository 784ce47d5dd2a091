"""Every op runs under torch.compile, in CUDA graphs, and on any stream and GPU without a wait for the host."""

import itertools

import pytest
import torch

from hub_kernels.verification import tensors_in

from ..harness import captured, on_side_stream
from .subjects import NativeCalls, assert_close, assert_identical, inexact, with_variables


def compiled(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, backend=backend)


def test_compile_with_changing_lengths(subject):
    function = compiled(subject.function)
    for length in (75, 110, 1100 if subject.call.kernel == "ssm" else 300):
        example = subject.example(length)
        # The second length makes the graph dynamic, and the third must reuse it.
        with torch.compiler.set_stance("fail_on_recompile" if length > 110 else "default"):
            got = subject.outcome(example, function)
        assert_identical(got, subject.outcome(example))


@pytest.mark.cpu_only
def test_compile_the_reference(op):
    example = op.example()
    assert_close(op.outcome(example, compiled(op.reference, "eager")), op.outcome(example, op.reference), example)


@pytest.mark.cpu_only
def test_compile_with_one_tensor_twice(differentiable, op):
    example = op.example()
    variables = [tensor.detach().requires_grad_() for tensor in example.variables]
    for first, second in itertools.combinations(range(len(variables)), 2):
        if (variables[first].shape, variables[first].dtype) == (variables[second].shape, variables[second].dtype):
            variables[second] = variables[first]
            break
    tied = with_variables(example, variables)
    outcomes = []
    for function in (compiled(op.function, "eager"), op.function):
        results = tied.call(function)
        outcomes.append([*results, *torch.autograd.grad(inexact(results), variables, op.cotangents(example))])
    assert_close(*outcomes, example)


@pytest.mark.cpu_only
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_op_refuses_a_backward_pass(differentiable, op, strict):
    class Layer(torch.nn.Module):
        def forward(self, *tensors):
            return op.function(
                *tensors[: len(example.args)], **dict(zip(example.kwargs, tensors[len(example.args) :], strict=True))
            )

    example = op.example().tracked()
    arguments = (*example.args, *example.kwargs.values())
    results = tensors_in(torch.export.export(Layer(), arguments, strict=strict).module()(*arguments))
    assert_close(results, example.results(op.function)[0], example)
    with pytest.raises(RuntimeError, match="exported program"):
        torch.autograd.grad([one.abs().sum() for one in results if one.requires_grad], example.variables)


@pytest.mark.slow
@pytest.mark.gpu  # on the CPU, Inductor first spends 20 s probing the C++ compiler
def test_inductor(op):
    example = op.example()
    assert_close(op.outcome(example, compiled(op.function, "inductor")), op.outcome(example), example)


def test_fakes_and_schemas_match_the_native_ops(subject):
    with NativeCalls(subject.kernel) as native:
        subject.outcome(subject.example())
    assert native.calls
    for op, arguments in native.calls:
        # torch's test of a schema can't compare 8-bit floats.
        has_fp8 = any(tensor.dtype == torch.float8_e4m3fn for tensor in tensors_in(arguments))
        checks = ("test_faketensor",) if has_fp8 else ("test_schema", "test_faketensor")
        report = torch.library.opcheck(op, arguments, test_utils=checks)
        assert set(report.values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_cuda_graph_follows_new_arguments(subject):
    example = subject.example(300)
    cotangents = subject.cotangents(example)
    graph, outcome = captured(lambda: subject.outcome(example, cotangents=cotangents))
    for seed in (1, 2):
        other = subject.example(300, seed)
        for tensor, values in zip(example.tensors, other.tensors, strict=True):
            tensor.copy_(values)
        graph.replay()
        assert_identical(outcome, subject.outcome(other))


@pytest.mark.gpu
def test_cuda_graph_of_the_reference(op):
    example, other = op.example(), op.example(seed=1)
    graph, (results, _) = captured(lambda: example.results(op.reference))
    for tensor, values in zip(example.tensors, other.tensors, strict=True):
        tensor.copy_(values)
    graph.replay()
    assert_close(results, other.results(op.reference)[0], example)


@pytest.mark.gpu
def test_side_stream_without_a_wait_for_the_host(subject):
    example = subject.example(300)
    cotangents, expected = subject.cotangents(example), subject.outcome(example)
    got = on_side_stream(lambda: subject.outcome(example, cotangents=cotangents), example.tensors[0])
    assert_identical(got, expected)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu(subject):
    example = subject.example()
    got = subject.outcome(example.map(lambda tensor: tensor.to("cuda:1")))
    assert torch.cuda.current_device() == 0
    assert_close([tensor.to("cuda:0") for tensor in got], subject.outcome(example), example)
