"""Every test runs on the native `attention` build of its device."""

import pytest
import torch

import hub_kernels

from ..harness import fallbacks, native_device, one_thread, parametrize_devices  # noqa: F401 (two are fixtures)

DTYPES = {"cpu": (torch.float32, torch.bfloat16), "cuda": (torch.float32, torch.bfloat16, torch.float16)}
REFERENCES = ["reference.attend", "reference.decode"]


def pytest_generate_tests(metafunc):
    parametrize_devices(metafunc, DTYPES)


@pytest.fixture
def device(request):
    return native_device("attention", request, REFERENCES)


@pytest.fixture
def kernel(device):
    return hub_kernels.get_kernel("attention", device=device)
