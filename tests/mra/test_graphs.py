"""torch.compile, the fake ops, TF32's switches, CUDA graphs and streams."""

import dataclasses

import pytest
import torch

from hub_kernels import ops

from ..harness import assert_same_bits, captured, on_side_stream
from .cases import assert_matches, random_case


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def by_length(q, k, v, mask, num_blocks):
    """The budget follows the length, as a model's may."""
    return ops.mra_attention(q, k, v, mask, num_blocks=(q.shape[2] + 31) // 32 * 2, diagonal_n_blocks=1)


def test_compile_with_changing_lengths(device):
    function = compiled(by_length)
    for length in (70, 130, 200, 1000):
        case = random_case(device, torch.bfloat16, length=length, padding="right", num_blocks=0)
        # The second length makes the graph dynamic, and the others must reuse it.
        with torch.compiler.set_stance("fail_on_recompile" if length >= 200 else "default"):
            got = {"inference": case(function), **case.results(function)}
        assert_same_bits(got, {"inference": case(by_length), **case.results(by_length)})


def test_compile_short_lengths_and_an_odd_head_size(device):
    function = compiled(ops.mra_attention)
    for length in (20, 30, 40):
        case = random_case(device, torch.float32, length=length, dim=5, approx_mode="sparse")
        assert torch.equal(case(function), case())


def test_compile_with_a_selection_and_one_tensor_thrice(device):
    def attend(q, k, v, mask, num_blocks):
        selection = ops.mra_select_blocks(k, v, mask.int(), num_blocks=num_blocks)
        return ops.mra_attention(q, q, q, mask.float(), num_blocks=0, selection=selection)

    case = random_case(device, torch.float32, padding="left")
    case.q.requires_grad_()
    outputs = [case(compiled(attend, dynamic=True)), case(attend)]
    assert torch.equal(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(out, case.q, case.grad_out)[0] for out in outputs))


@pytest.mark.slow
@pytest.mark.gpu  # on the CPU, Inductor first spends 20 s probing the C++ compiler
def test_inductor(device):
    case = random_case(device, torch.bfloat16, padding="right")
    assert_same_bits(case.results(compiled(ops.mra_attention, "inductor")), case.results())


def switch_all_backends(on):
    torch.backends.cuda.matmul.fp32_precision = "none"  # a compilation pins it to the value that it inherited
    torch.backends.fp32_precision = "tf32" if on else "ieee"


SWITCHES = {
    "allow_tf32": lambda on: setattr(torch.backends.cuda.matmul, "allow_tf32", on),
    "matmul_precision": lambda on: torch.set_float32_matmul_precision("high" if on else "highest"),
    "fp32_precision": lambda on: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32" if on else "ieee"),
    "all_backends": switch_all_backends,
}


@pytest.mark.parametrize("switch", SWITCHES)
def test_every_tf32_switch_reaches_the_op(device, kernel, switch):
    traced = []

    def record(graph, _):
        traced.extend(node.args[-1] for node in graph.graph.nodes if "attention" in str(node.target))
        return graph

    case, function, outputs = random_case(device, torch.float32), compiled(ops.mra_attention, record), []
    for on in (False, True):
        SWITCHES[switch](on)
        assert kernel.native.allows_tf32() == on
        outputs.append(case())
        assert torch.equal(case(function), outputs[-1])
    assert traced == [False, True]
    assert torch.equal(*outputs) == (device == "cpu")


def test_fakes_match_the_ops(device, kernel):
    native = kernel._ops.ops
    case = random_case(device, torch.bfloat16, padding="right")
    inputs, options = (case.q, case.k, case.v), (0.2, True, False)
    summary = native.summarize(*inputs, case.mask)
    attention = (*inputs, *summary, native.select(*summary, 0.2, 9, 1, 1), *options)
    out, *normalizers = native.attend(*attention)
    indices = torch.arange(10, device=device, dtype=torch.int32).view(2, 5)
    sparse, dense = torch.randn(2, 5, 32, 32, device=device), torch.randn(2, 4, 7, 32, device=device)
    calls = [
        (native.summarize, (*inputs, case.mask)),
        (native.select, (*summary, 0.2, 9, 1, 1)),
        (native.attend, attention),
        (native.attend_backward, (case.grad_out, out.transpose(1, 2), *normalizers, *attention)),
        (native.attention, (*inputs, None, 9, 0, 0, *options)),
        (native.index_max, (sparse[:, :, 0].mT, indices, 3, 4)),
        (native.mm_to_sparse, (dense[:, :3], dense, indices)),
        (native.sparse_dense_mm, (sparse, indices, dense, 3)),
        (native.reduce_sum, (sparse, indices, 3, 4)),
        (native.scatter, (dense[:, :, 0], indices, 3)),
    ]
    for op, arguments in calls:
        assert torch.library.opcheck(op.default, arguments, test_utils="test_faketensor").popitem()[1] == "SUCCESS"


@pytest.mark.gpu
def test_cuda_graph_follows_new_inputs_and_padding(device, dtype):
    case = random_case(device, dtype, length=300, padding="right", first_n_blocks=1)
    graph, (inference, outputs) = captured(lambda: (case(), case.results()))
    for seed, padding in enumerate(["left", "scattered"], 1):
        other = random_case(device, dtype, length=300, padding=padding, seed=seed)
        for field in dataclasses.fields(case)[:-1]:
            getattr(case, field.name).copy_(getattr(other, field.name))
        graph.replay()
        assert_matches(case, outputs, case.expected())
        assert torch.equal(inference, outputs["out"])


@pytest.mark.gpu
def test_cuda_graph_of_the_fallback(device, fallbacks):
    case = random_case(device, torch.float32, dim=136)
    graph, out = captured(case)
    case.v.neg_()
    graph.replay()
    assert_matches(case, {"out": out}, case.expected())
    assert fallbacks


@pytest.mark.gpu
def test_side_stream_without_a_wait_for_the_host(device, kernel):
    case = random_case(device, torch.float32, length=128, dim=20, padding="right")
    case.mask, indices = case.mask.long(), torch.arange(6, device=device).view(2, 3)

    def run():
        tiles = kernel.scatter(case.q[:, 0, :32, :2].mT, indices, 3)
        sums = kernel.reduce_sum(tiles, indices, 2, 3)
        return {
            "sums": sums,
            "given": case.replace(selection=case.selection())(),
            "inference": case(),
            **case.results(),
        }

    assert_same_bits(run(), on_side_stream(run, case.q))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu(device):
    case = random_case("cuda:1", torch.bfloat16)
    assert_matches(case, case.results(), case.expected())
    assert torch.cuda.current_device() == 0
