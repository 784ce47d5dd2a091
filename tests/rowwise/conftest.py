"""Every test runs on the native `rowwise` build of its device."""

import pytest
import torch

import hub_kernels

from ..harness import fallbacks, native_device, one_thread, parametrize_devices  # noqa: F401 (two are fixtures)

DTYPES = dict.fromkeys(("cpu", "cuda"), (torch.float32, torch.bfloat16, torch.float16))
REFERENCES = [f"reference.{op}" for op in ("layer_norm", "softmax", "relu", "softmax_backward", "relu_backward")]
REFERENCES += [f"{module}.reference" for module in ("norms", "rotary", "gates", "routing", "losses")]
REFERENCES += ["norms.added_reference"]


def pytest_generate_tests(metafunc):
    parametrize_devices(metafunc, DTYPES)


@pytest.fixture
def device(request, monkeypatch):
    """Small fp32 ReLUs on the CPU, which are left to torch otherwise, run natively too."""
    for least in ("_LEAST_CPU_RELU", "_LEAST_TRAINED_CPU_RELU"):
        monkeypatch.setattr(hub_kernels.get_kernel("rowwise", device=request.param).functional, least, 0)
    return native_device("rowwise", request, REFERENCES)


@pytest.fixture
def kernel(device):
    return hub_kernels.get_kernel("rowwise", device=device)
