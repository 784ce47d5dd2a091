"""transpose_experts moves bits."""

import pytest
import torch

from hub_kernels import ops

SHAPES = [(1, 1, 1), (3, 1, 70), (3, 70, 1), (2, 64, 128), (3, 37, 131), (2, 264, 136), (1, 4200, 9), (66_000, 2, 3)]


def random_bits(shape, element, device, offset=0):
    """Any pattern, NaNs with payloads among them."""
    count = torch.Size(shape).numel() + offset
    noise = torch.randint(
        256, (count * element.itemsize,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    return noise.to(device).view(element)[offset:].view(shape)


def assert_transposed(out, weight):
    assert out.dtype == weight.dtype
    assert out.is_contiguous()
    assert out.data_ptr() != weight.data_ptr()
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[weight.element_size()]
    assert torch.equal(out.view(integers), weight.view(integers).mT)


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("element", [torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.int64], ids=str)
def test_every_bit_is_kept(device, element, shape, offset):
    weight = random_bits(shape, element, device, offset)
    assert_transposed(ops.transpose_experts(weight), weight)


def test_views(device):
    weight = random_bits((4, 40, 72), torch.float16, device)
    for view in (weight.mT, weight[::2, 1:, 3::2], weight[:1].expand(3, -1, -1)):
        assert_transposed(ops.transpose_experts(view), view)


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0)], ids=str)
def test_empty(device, shape):
    assert ops.transpose_experts(torch.empty(shape, device=device)).shape == (shape[0], shape[2], shape[1])


def test_gradient(device, dtype):
    weight = torch.randn(3, 5, 7, device=device, dtype=dtype, requires_grad=True)
    grad = torch.randn(3, 7, 5, device=device, dtype=dtype)
    assert torch.equal(torch.autograd.grad(ops.transpose_experts(weight), weight, grad)[0], grad.mT)


def test_lazily_conjugated_and_negated_views(device):
    weight = torch.randn(2, 3, 5, device=device, dtype=torch.complex64).conj()
    for view in (weight, weight.imag):
        assert torch.equal(ops.transpose_experts(view), view.mT)


def test_wide_elements_take_the_reference(device, fallbacks):
    weight = torch.randn(2, 3, 5, device=device, dtype=torch.complex128)
    assert torch.equal(ops.transpose_experts(weight), weight.mT)
    assert len(fallbacks) == 1
    assert "at most 8 bytes" in fallbacks[0]
