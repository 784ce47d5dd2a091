"""torch.compile, the fake ops, CUDA graphs and streams."""

import pytest
import torch

from hub_kernels import ops

from ..harness import assert_same_bits, captured, on_side_stream
from .layers import assert_all_close, assert_close, clamped_gate, random_layer


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_compile_with_changing_lengths(device):
    compiled = torch.compile(ops.moe_experts, fullgraph=True, backend="aot_eager")
    for tokens in (20, 30, 40):
        layer = random_layer(device, torch.bfloat16, tokens=tokens)
        # The second length makes the graph dynamic, and the third must reuse it.
        with torch.compiler.set_stance("fail_on_recompile" if tokens == 40 else "default"):
            got = {"inference": layer(compiled), **layer.results(compiled)}
        assert_same_bits(got, {"inference": layer(), **layer.results()})


@pytest.mark.parametrize(
    "options",
    [
        {"activation": clamped_gate(torch.bfloat16, 1.0, alpha=1.7, up_offset=1.0), "interleaved": True},
        {"activation": torch.tanh, "gated": False},
    ],
    ids=["clamped", "function"],
)
def test_compile_with_options(device, options):
    layer = random_layer(device, torch.bfloat16, bias=True, transposed=True, **options)
    compiled = torch.compile(ops.moe_experts, fullgraph=True, backend="aot_eager")
    assert_same_bits(layer.results(compiled), layer.results())


@pytest.mark.slow
@pytest.mark.gpu  # on the CPU, Inductor first spends 20 s probing the C++ compiler
def test_inductor(device):
    layer = random_layer(device, torch.bfloat16, transposed=True)
    assert_same_bits(layer.results(torch.compile(ops.moe_experts, fullgraph=True)), layer.results())


def test_compile_transpose(device):
    weight = torch.randn(3, 5, 7, device=device, requires_grad=True)
    out = torch.compile(ops.transpose_experts, fullgraph=True, backend="aot_eager")(weight)
    assert torch.equal(out, weight.mT)
    assert torch.equal(torch.autograd.grad(out, weight, out)[0], weight)


def test_fakes_match_the_ops(device, kernel):
    native = kernel._ops.ops
    layer = random_layer(device, torch.bfloat16, bias=True)
    hidden, up_proj, down_proj, scores, up_bias, down_bias = layer.tensors.values()
    gate = kernel.gates.gate_arguments("silu", True, False)
    routing = native.route(layer.ids, len(up_proj))
    act, pre = native.up(hidden, up_proj, up_bias, *routing, *gate, True)
    calls = [
        (native.route, (layer.ids, len(up_proj))),
        (native.up, (hidden, up_proj, up_bias, *routing, *gate, True)),
        (native.up, (hidden, up_proj, None, *routing, *kernel.gates.NO_GATE, False)),
        (native.down, (act, down_proj, down_bias, scores, *routing)),
        (native.experts, (hidden, up_proj, down_proj, layer.ids, scores, up_bias, down_bias, *gate)),
        (native.down_backward, (layer.grad_out, down_proj.mT, pre, scores, *routing, *gate)),
        (native.weight_grad, (act, hidden, *routing, False)),
        (native.weight_grad, (act, hidden, *routing, True)),
        (native.transpose, (up_proj,)),
    ]
    for op, arguments in calls:
        report = torch.library.opcheck(op.default, arguments, test_utils=("test_schema", "test_faketensor"))
        assert set(report.values()) == {"SUCCESS"}


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 50, 800])
def test_cuda_graph_follows_new_inputs_and_routing(device, dtype, tokens):
    sizes = {"tokens": tokens, "hidden": 136, "inner": 72, "experts": 16, "top_k": 4, "bias": True}
    layer = random_layer(device, dtype, **sizes)
    graph, outputs = captured(lambda: {"inference": layer(), **layer.results()})
    for seed in (1, 2):
        other = random_layer(device, dtype, seed=seed, **sizes)
        layer.ids.copy_(other.ids if seed == 1 else other.ids % 3)
        for name, tensor in other.tensors.items():
            layer.tensors[name].copy_(tensor)
        graph.replay()
        expected = layer.expected()
        assert_all_close(outputs, expected | {"inference": expected["out"]}, dtype)


@pytest.mark.gpu
def test_cuda_graph_of_the_fallback(device, fallbacks):
    layer = random_layer(device, torch.float32)
    graph, out = captured(layer)
    layer.ids.copy_(layer.ids.flip(0))
    graph.replay()
    assert_close(out, layer.expected()["out"], torch.float32)
    assert fallbacks


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 50])
def test_side_stream_without_a_wait_for_the_host(device, tokens):
    layer = random_layer(device, torch.bfloat16, tokens=tokens, experts=16, bias=True)

    def run():
        swapped = ops.transpose_experts(layer.tensors["hidden"][None])
        return {"inference": layer(), "swapped": swapped, **layer.results()}

    assert_same_bits(run(), on_side_stream(run, layer.tensors["hidden"]))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu(device):
    layer = random_layer("cuda:1", torch.bfloat16)
    assert_all_close(layer.results(), layer.expected(), torch.bfloat16)
    assert torch.cuda.current_device() == 0
