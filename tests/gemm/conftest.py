"""Tests get `device` and `dtype` as tests/harness.py says, with the native build of `gemm`."""

import pytest
import torch

import hub_kernels

from ..harness import fallbacks, native_device, one_thread, parametrize_devices  # noqa: F401 (two are fixtures)

HALVES = (torch.bfloat16, torch.float16)
REFERENCES = [f"reference.{name}" for name in ("gemm", "bce_forward", "bce_backward", "bce_step")] + ["head.reference"]


def pytest_generate_tests(metafunc):
    sixteen_bits = "half" in metafunc.fixturenames
    parametrize_devices(metafunc, {"cpu": HALVES if sixteen_bits else (*HALVES, torch.float32), "cuda": HALVES})


@pytest.fixture
def device(request):
    return native_device("gemm", request, REFERENCES)


@pytest.fixture
def half(dtype):
    """In the place of `dtype`, for the 16-bit types alone."""
    return dtype


@pytest.fixture
def kernel(device):
    return hub_kernels.get_kernel("gemm", device=device)
