"""Results and gradients for every way in which the kernels divide rows."""

import dataclasses

import pytest
import torch

from hub_kernels import ops

from ..harness import among_nans, assert_same_bits, poisoned_memory
from .cases import OPS, assert_matches, random_case

# Teams of each size, with and without a last team that lacks a row; one batch and several; aligned and not.
NARROW = [(1,), (3, 1), (5, 2), (70, 7), (131, 8), (9, 13), (2, 3, 5, 24), (37, 64), (11, 197), (33, 256), (13, 768)]
WIDE = [(7, 1001), (5, 2560), (3, 4096), (3, 8192), (3, 8200), (2, 9001), (3, 20488), (2, 65536), (2, 70_003)]
# Softmax has a kernel of its own for up to six vectors a thread.
AROUND_SIX_VECTORS = [(9, 384), (9, 392), (9, 776), (5, 1536), (5, 1544), (3, 2304), (3, 4608), (3, 4616)]


def check(case):
    with poisoned_memory():
        results, inference = case.results(), case()
    assert_matches(case, results)
    assert torch.equal(inference, results["out"])
    assert inference.is_contiguous()


@pytest.mark.parametrize("op", OPS)
def test_widths(device, dtype, op):
    for shape in (*NARROW, *WIDE, *AROUND_SIX_VECTORS, (2, 140_000)):
        check(random_case(op, device, dtype, *shape))


def test_many_rows_for_each_partial_sum(device, dtype):
    """Blocks and clusters go round their buffers several times, and the last round is partial."""
    on_gpu = [(5501, 768), (701, 8192), (331, 12288), (171, 32768), (83, 65536), (40, 65544)]
    for shape in [(1100, 40), (17_000, 3), (300_001, 8), *(on_gpu if device == "cuda" else [])]:
        case = random_case("layer_norm", device, dtype, *shape)
        case.grad_out /= 4  # keeps the sum of 300,001 rows within fp16
        check(case)


@pytest.mark.parametrize("absent", [(), ("weight",), ("bias",), ("weight", "bias")], ids=str)
def test_absent_and_frozen_parameters(device, dtype, absent):
    for shape in ((19, 72), (5, 33), (2, 40_000)):
        case = random_case("layer_norm", device, dtype, *shape)
        case.inputs = {name: tensor for name, tensor in case.inputs.items() if name not in absent}
        for frozen in ((), ("weight",), ("bias",), ("weight", "bias"), ("x",)):
            if len(case.inputs) > 1 or frozen == ():
                check(dataclasses.replace(case, frozen=frozen))


@pytest.mark.parametrize("others", [(torch.float32, torch.float32), (torch.bfloat16, torch.float16)], ids=str)
def test_parameters_in_another_dtype(device, dtype, others):
    case = random_case("layer_norm", device, torch.float32, 9, 50)
    case.inputs = {name: one.to(to) for (name, one), to in zip(case.inputs.items(), (dtype, *others), strict=True)}
    case.grad_out = case.grad_out.to(dtype)
    check(case)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("layout", [{}, {"offset": 1}, {"row_gap": 3}, {"step": 2}], ids=str)
def test_views(device, dtype, op, layout):
    for width in (37, 96):
        case = random_case(op, device, dtype, 6, width)
        assert_same_bits(case.with_tensors(lambda tensor: among_nans(tensor, **layout)).results(), case.results())


@pytest.mark.parametrize("op", OPS)
def test_transposed_input_and_expanded_gradient(device, op):
    case = random_case(op, device, torch.float32, 4, 10, 24)
    case.inputs["x"] = case.inputs["x"].mT.contiguous().mT
    case.grad_out = case.grad_out[:1, :1].expand(4, 10, 24)
    check(case)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("shape", [(0, 8), (3, 0, 5), (4, 0)], ids=str)
def test_no_elements(device, fallbacks, op, shape):
    case = random_case(op, device, torch.float32, *shape)
    for name, got in case.results().items():
        assert torch.equal(got, torch.zeros_like(case.inputs.get(name, case.inputs["x"])))
    assert fallbacks == []


def test_relu_around_the_blocks_of_its_mask(device, dtype):
    torch.set_num_threads(3)
    for count in (511, 512, 513, 1024, 2**17 - 1, 2**17 + 1):
        check(random_case("relu", device, dtype, count))


@pytest.mark.gpu
@pytest.mark.parametrize("extra", [-3, 3])
def test_relu_around_the_size_of_a_short_pass(device, dtype, extra):
    x = torch.randn(64 * 2**20 // dtype.itemsize + extra, device=device, dtype=dtype)
    with poisoned_memory():
        assert torch.equal(ops.relu(x).double(), x.double().clamp(min=0))


@pytest.mark.cpu_only
def test_relu_saves_one_bit_an_element(device, dtype):
    out = ops.relu(torch.ones(8, 512, dtype=dtype, requires_grad=True))
    assert [saved.nbytes for saved in out.grad_fn.saved_tensors] == [512]


def test_scalars(device, dtype):
    x = torch.tensor(-2.0, device=device, dtype=dtype, requires_grad=True)
    results = [ops.softmax(x), ops.relu(x), ops.relu(-x)]
    assert [out.tolist() for out in results] == [1, 0, 2]
    assert [torch.autograd.grad(out, x)[0].tolist() for out in results] == [0, 0, -1]


@pytest.mark.cpu_only
@pytest.mark.parametrize("op", OPS)
def test_bits_do_not_depend_on_the_threads(device, op):
    case = random_case(op, device, torch.float32, 1031, 197)
    expected = case.results()
    for threads in (2, 5):
        torch.set_num_threads(threads)
        assert_same_bits(case.results(), expected)


@pytest.mark.parametrize("op", OPS)
def test_same_bits_on_every_run_and_in_any_batch(device, op):
    for shape in ((3000, 768), (300, 16384)) if device == "cuda" else ((40, 200),):
        case = random_case(op, device, torch.bfloat16, *shape)
        expected = case.results()
        for _ in range(20):
            assert_same_bits(case.results(), expected)
        case.inputs["x"] = case.inputs["x"][5:6]
        assert torch.equal(case(), expected["out"][5:6])


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(("op", "width"), [("layer_norm", 4096), ("layer_norm", 4099), ("softmax", 4099), ("relu", 64)])
def test_offsets_past_32_bits(device, op, width):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of free GPU memory")
    last = random_case(op, device, torch.bfloat16, 8, width)

    def after_zeros(tensor):
        if tensor.dim() == 1:
            return tensor
        whole = tensor.new_zeros(2**32 // width + 16, width)
        whole[-8:] = tensor
        return whole

    results = last.with_tensors(after_zeros).results()
    assert_matches(last, {name: got[-8:] if got.dim() == 2 else got for name, got in results.items()})
