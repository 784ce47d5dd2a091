"""torch.compile, the fake ops, CUDA graphs, streams, and what only a fresh process shows."""

from pathlib import Path

import pytest
import torch

from hub_kernels import ops

from ..harness import assert_same_bits, captured, on_side_stream, run_python, run_tests_with_capability
from .mimo_cases import STATE, assert_matches, decode, native_calls, random_case, reference, without


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, backend=backend)


def packed(device, length, **options):
    return random_case(device, batch=1, length=length, bounds=[0, 7, length - 2], carried=True, **options)


def mamba2(device, length):
    return random_case(device, length=length, rank=1, present=("skip",))


@pytest.mark.slow
@pytest.mark.parametrize("make", [mamba2, packed])
def test_compile_with_changing_lengths(device, kernel, make):
    function, interval = compiled(ops.mimo_scan), kernel.mimo_fakes.checkpoint_interval(1)
    for length in (20, 30, 40, 2 * interval + 50):
        case = make(device, length)
        # The second length makes the graph dynamic, and the others must reuse it.
        with torch.compiler.set_stance("fail_on_recompile" if length >= 40 else "default"):
            results = case.results(function)
        assert_matches(case, results, case.results())


@pytest.mark.cpu_only
def test_compile_inference_and_one_tensor_twice(device):
    def scan(x, b, dt, **others):
        return ops.mimo_scan(x, b, b, dt, -dt, z=x, trap=dt)

    case = random_case(device, present=())
    assert_same_bits(case.outputs(compiled(scan)), case.outputs(scan))
    assert_matches(case, case.results(compiled(scan)), case.results(scan))


@pytest.mark.cpu_only
def test_compile_steps(device):
    for case in (random_case(device, length=3, carried=True), random_case(device, length=3, present=(), carried=True)):
        if "trap" not in case.tensors:
            del case.tensors["phase"], case.tensors["k_prev"], case.tensors["x_prev"]
        assert_same_bits(decode(case, compiled(ops.mimo_step)), decode(case))


@pytest.mark.slow
def test_compile_the_reference():
    case = packed("cpu", 40)
    assert_matches(case, case.results(compiled(reference().mimo_scan, "eager")), case.expected())


@pytest.mark.slow
@pytest.mark.gpu  # on the CPU, Inductor first spends 20 s probing the C++ compiler
def test_inductor(device):
    case = random_case(device, present=without("trap"))
    assert_matches(case, case.results(compiled(ops.mimo_scan, "inductor")), case.expected())
    case = random_case(device, length=1, carried=True)
    assert_same_bits(decode(case, compiled(ops.mimo_step, "inductor")), decode(case))


def test_fakes_match_the_ops(device, kernel):
    for op, arguments in native_calls(kernel, random_case(device, carried=True)):
        outcome = torch.library.opcheck(op.default, arguments, test_utils=("test_faketensor", "test_schema"))
        assert set(outcome.values()) == {"SUCCESS"}
    for rank in range(1, 9):
        op, arguments = native_calls(kernel, random_case(device, length=2048, rank=rank, carried=True))[2]
        assert op(*arguments)[2].numel() == 2048 // kernel.mimo_fakes.checkpoint_interval(rank) * 2 * 4 * 16 * 32


@pytest.mark.gpu
def test_cuda_graph_follows_new_inputs_and_boundaries(device):
    case = packed(device, 300)
    graph, results = captured(case.results)
    for name, tensor in packed(device, 300, seed=1).tensors.items():
        case.tensors[name].copy_(tensor)
    case.options["cu_seqlens"].copy_(torch.tensor([0, 100, 200]))
    graph.replay()
    assert_matches(case, results, case.expected())


@pytest.mark.gpu
def test_cuda_graph_of_a_step(device):
    case = random_case(device, length=3, carried=True)
    token = case.tokens(slice(1))
    token = token.replace(**{name: tensor.clone() for name, tensor in token.tensors.items()})
    graph, results = captured(lambda: decode(token, state=[token.tensors[name] for name in STATE]))
    for index in range(3):
        for name, tensor in case.tokens(slice(index, index + 1)).tensors.items():
            if index == 0 or name not in STATE:
                token.tensors[name].copy_(tensor)
        graph.replay()
    expected = decode(case)
    assert_same_bits(results, expected | {"y": expected["y"][:, 2:]})


@pytest.mark.gpu
def test_side_stream_without_a_wait_for_the_host(device):
    case, tokens = packed(device, 2100, width=20), random_case(device, length=2, carried=True)
    assert_same_bits(case.results(), on_side_stream(case.results, case.tensors["omega"]))
    assert_same_bits(decode(tokens), on_side_stream(lambda: decode(tokens), tokens.tensors["x"]))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu(device):
    case = random_case("cuda:1", length=5, carried=True)
    assert_matches(case, case.results(), case.expected())
    assert_matches(case, decode(case), case.expected())
    assert torch.cuda.current_device() == 0


@pytest.mark.slow
@pytest.mark.cpu_only
def test_first_call_is_compiled(device):
    script = """
import torch, hub_kernels
from tests.ssm.mimo_cases import assert_matches, random_case
case = random_case("cpu", length=5, carried=True)
results = case.results(torch.compile(hub_kernels.ops.mimo_scan, fullgraph=True, backend="eager"))
assert_matches(case, results, case.expected())
print(*(record.name for record in hub_kernels.loaded()))
"""
    assert run_python("-c", script) == "ssm\n"


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_lower_instruction_set(capability):
    files = [Path(__file__).with_name(f"test_mimo_{name}.py") for name in ("scan", "step")]
    assert " passed" in run_tests_with_capability(
        capability, files, "test_sizes or odd_sizes or split-1 or adjacent-2 or split-8"
    )
