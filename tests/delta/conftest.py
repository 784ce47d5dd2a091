"""Every test runs on the native `delta` build of its device."""

import pytest
import torch

import hub_kernels

from ..harness import fallbacks, native_device, one_thread, parametrize_devices  # noqa: F401 (two are fixtures)

DTYPES = {"cpu": (torch.float32,), "cuda": (torch.float32, torch.bfloat16, torch.float16)}


def pytest_generate_tests(metafunc):
    parametrize_devices(metafunc, DTYPES)


@pytest.fixture
def device(request):
    return native_device("delta", request, ["reference.delta_rule"])


@pytest.fixture
def kernel(device):
    return hub_kernels.get_kernel("delta", device=device)


@pytest.fixture(params=[False, True], ids=["gated", "kda"])
def kda(request):
    return request.param
