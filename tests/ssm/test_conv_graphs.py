"""The causal convolution under torch.compile, in CUDA graphs, at huge offsets and on lower instruction sets."""

from pathlib import Path

import pytest
import torch

from hub_kernels import ops

from ..harness import assert_same_bits, captured, on_side_stream, run_python
from .conv_cases import conv_case
from .lti_cases import assert_matches, check
from .test_lti_graphs import compiled


@pytest.mark.parametrize("options", [{}, {"slots": 4, "bounds": [[0, 9, 20], [0, 17, 19]]}], ids=["plain", "packed"])
def test_compile_with_changing_lengths(device, options):
    function = compiled(conv_case(device, torch.bfloat16, **options).function)
    for length in (20, 30, 300):
        case = conv_case(device, torch.bfloat16, length=length, **options)
        # The second length makes the graph dynamic, and the third must reuse it.
        with torch.compiler.set_stance("fail_on_recompile" if length > 30 else "default"):
            assert_same_bits(case.through(function).results(), case.results())


def test_compiled_update_changes_the_callers_state(device):
    x, weight, bias = conv_case(device, torch.bfloat16, length=6).inputs.values()
    step, state = compiled(ops.causal_conv1d), x.new_zeros(2, 36, 4)
    pieces = [step(token, weight, bias, state=state) for token in x.split(1, 2)]
    assert torch.equal(torch.cat(pieces, 2), ops.causal_conv1d(x, weight, bias))
    assert torch.equal(state, x[..., 2:])


@pytest.mark.cpu_only
def test_fakes_match_the_ops(device, kernel):
    native = kernel._ops.ops
    x, weight, bias, state = conv_case(device, torch.bfloat16, slots=3).inputs.values()
    x, weight = x.contiguous().mT, weight.float()
    for op, arguments in [
        (native.causal_conv1d, (x, weight, bias, None, True)),
        (native.causal_conv1d_update, (x, weight, bias, None, True, state)),
        (native.causal_conv1d_backward, (x, weight, bias, None, True, x)),
        (native.causal_conv1d_backward, (x, weight, None, None, True, x)),
    ]:
        outcomes = torch.library.opcheck(op.default, arguments, test_utils=("test_schema", "test_faketensor"))
        assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_cuda_graph_follows_new_inputs_and_boundaries(device):
    case = conv_case(device, torch.bfloat16, bounds=[[0, 9, 150], [0, 70, 150]])
    graph, results = captured(case.results)
    other = conv_case(device, torch.bfloat16, bounds=[[0, 100, 140], [0, 1, 150]], seed=1)
    for name, tensor in (case.inputs | case.cotangents).items():
        tensor.copy_((other.inputs | other.cotangents)[name])
    case.function.keywords["cu_seqlens"].copy_(other.function.keywords["cu_seqlens"])
    graph.replay()
    assert_matches(other, results)


@pytest.mark.gpu
def test_decoding_in_a_cuda_graph(device):
    x, weight, bias = conv_case(device, torch.bfloat16, length=9).inputs.values()
    token, state = x[..., :1].clone(), x.new_zeros(2, 36, 4)
    graph, y = captured(lambda: ops.causal_conv1d(token, weight, bias, activation="silu", state=state))
    state.zero_()
    for given, expected in zip(
        x.unbind(2), ops.causal_conv1d(x, weight, bias, activation="silu").unbind(2), strict=True
    ):
        token.copy_(given[..., None])
        graph.replay()
        assert torch.equal(y[..., 0], expected)


@pytest.mark.gpu
def test_side_stream_without_a_wait_for_the_host(device):
    case = conv_case(device, torch.bfloat16, slots=4, bounds=[[0, 9, 150], [0, 70, 140]])
    for function in (case, case.results):
        assert_same_bits(function(), on_side_stream(function, case.inputs["weight"]))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu(device):
    case = conv_case("cuda:1", torch.bfloat16, slots=4)
    assert_matches(case, case.results() | case())
    assert torch.cuda.current_device() == 0


def test_strides_past_32_bits(device):
    """On the CPU, the pages between the tokens are never touched."""
    wide = torch.empty(2**31 + 2**13, dtype=torch.bfloat16, device=device)
    for strides in ((2**31, 1, 64), (64, 1, 2**30)):
        for slots in (None, 3):
            case = conv_case(device, torch.bfloat16, length=3, slots=slots)
            case.inputs["x"] = wide.as_strided((2, 36, 3), strides).copy_(case.inputs["x"])
            check(case)
        x, weight, bias, state = conv_case(device, torch.bfloat16, length=2, slots=3).inputs.values()
        apart = wide.as_strided((2, 36, 3), strides).copy_(state)
        assert torch.equal(*(ops.causal_conv1d(x, weight, bias, state=one) for one in (apart, state)))
        assert torch.equal(apart, state)


@pytest.mark.gpu
@pytest.mark.slow
def test_more_than_2_to_the_31_elements(device):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    case = conv_case(device, torch.bfloat16, 1, 4096, 64)
    huge = case.map(lambda tensor: tensor)
    for part, name in ((huge.inputs, "x"), (huge.cotangents, "y")):
        tail = part[name]
        part[name] = tail.new_zeros(1, 2**19 + 64, 4096).mT
        part[name][..., -64:] = tail
    assert_matches(case, {name: got[..., -64:] for name, got in huge.results(["x", "weight"]).items()})


EACH_PATH = """
from tests.ssm.conv_cases import DTYPES, conv_case
from tests.ssm.lti_cases import assert_matches

for dtype in DTYPES["cpu"]:
    for options in ({"width": 3, "activation": None}, {"slots": 4, "bounds": [[0, 2, 130, 150], [0, 70, 140, 140]]}):
        case = conv_case("cpu", dtype, channels=531, **options)
        assert_matches(case, case.results() | case())
"""


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_lower_instruction_set(monkeypatch, capability):
    """A script starts in half the time of pytest."""
    if capability == "avx2" and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("needs AVX2")
    monkeypatch.chdir(Path(__file__).parents[2])
    assert run_python("-c", EACH_PATH + "print(dtype)", ATEN_CPU_CAPABILITY=capability) == "torch.float16\n"
