"""Both time-invariant scans under torch.compile, in CUDA graphs, on other streams and on lower instruction sets."""

from pathlib import Path

import pytest
import torch

from hub_kernels import ops

from ..harness import assert_same_bits, captured, on_side_stream, run_tests_with_capability
from .lti_cases import assert_matches, diagonal_case, lti_case

CASES = {
    "lti": lambda device, **options: lti_case(device, torch.bfloat16, **options),
    "diagonal": lambda device, **options: diagonal_case(device, torch.complex64, reverse=True, **options),
}
each_op = pytest.mark.parametrize("make", CASES.values(), ids=CASES)


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


@each_op
def test_compile_with_changing_lengths(device, make):
    function = compiled(make(device).function)
    for steps in (20, 30, 40, 1100):
        case = make(device, steps=steps)
        # The second length makes the graph dynamic, and the others must reuse it.
        with torch.compiler.set_stance("fail_on_recompile" if steps > 30 else "default"):
            assert_same_bits(case.through(function).results(), case.results())


@pytest.mark.cpu_only
def test_compile_with_one_tensor_twice(device):
    def tied(u, a, b, c, d):
        return ops.lti_scan(u, a, b, b, d, return_state=True)

    case = lti_case(device, torch.float32, carried=False).through(tied)
    assert_same_bits(case.through(compiled(tied)).results(["b"]), case.results(["b"]))
    assert_same_bits(case.through(compiled(tied))(), case())


@pytest.mark.cpu_only
def test_compile_the_fallback(device, fallbacks):
    case = lti_case(device, torch.float64, steps=5)
    assert_matches(case, case.through(compiled(case.function)).results())
    assert fallbacks


@pytest.mark.cpu_only
def test_fakes_match_the_ops(device, kernel):
    native = kernel._ops.ops
    case = lti_case(device, torch.bfloat16)
    inputs, cotangents = case.inputs.values(), case.cotangents.values()
    a, drive = torch.randn(1, 5, 2), torch.randn(3, 7, 5, 2)
    for op, arguments in [
        (native.lti_scan, (*inputs,)),
        (native.lti_scan_backward, (*inputs, *cotangents, True)),
        (native.lti_scan_backward, (*inputs, *cotangents, False)),
        (native.diagonal_scan, (a, drive, None, False)),
        (native.diagonal_scan_backward, (a, drive, drive[:, 0], drive, True)),
    ]:
        assert torch.library.opcheck(op.default, arguments, test_utils="test_faketensor").popitem()[1] == "SUCCESS"


@pytest.mark.gpu
@each_op
def test_cuda_graph_follows_new_inputs(device, make):
    case = make(device, steps=1100)
    graph, results = captured(case.results)
    for name, values in make(device, steps=1100, seed=1).inputs.items():
        case.inputs[name].copy_(values)
    graph.replay()
    assert_matches(case, results)


@pytest.mark.gpu
@each_op
def test_side_stream_without_a_wait_for_the_host(device, make):
    case = make(device, steps=1100)
    assert_same_bits(case.results(), on_side_stream(case.results, case.inputs["a"]))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_op
def test_tensors_on_another_gpu(device, make):
    case = make("cuda:1")
    assert_matches(case, case.results())
    assert torch.cuda.current_device() == 0


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_lower_instruction_set(capability):
    files = [Path(__file__).with_name(f"test_{name}.py") for name in ("lti", "diagonal")]
    keywords = "golden or strided or 19 or 20001 or 257-64"
    assert " passed" in run_tests_with_capability(capability, files, keywords)
