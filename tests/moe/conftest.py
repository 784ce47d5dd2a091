"""A test that takes `device` runs on each device's native build; one that also takes `dtype`, in each dtype."""

import pytest
import torch

import hub_kernels

DTYPES = {"cpu": (torch.bfloat16, torch.float32), "cuda": (torch.bfloat16, torch.float16)}


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu_only: about the CPU build alone")
    config.addinivalue_line("markers", "slow: takes huge tensors or another process; leave it out under a sanitizer")


def pytest_generate_tests(metafunc):
    if "device" not in metafunc.fixturenames:
        return
    marked = metafunc.definition.get_closest_marker
    devices = ["cuda"] if marked("gpu") else ["cpu"] if marked("cpu_only") else list(DTYPES)
    marks = {"cpu": [], "cuda": [pytest.mark.gpu]}
    if "dtype" in metafunc.fixturenames:
        cases = [
            pytest.param(device, dtype, marks=marks[device], id=f"{device}-{str(dtype).removeprefix('torch.')}")
            for device in devices
            for dtype in DTYPES[device]
        ]
        metafunc.parametrize(("device", "dtype"), cases, indirect=["device"])
    else:
        metafunc.parametrize("device", [pytest.param(device, marks=marks[device]) for device in devices], indirect=True)


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, waking torch's pool for each small op takes most of the time. test_threads.py uses more."""
    usual = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(usual)


@pytest.fixture
def device(request, monkeypatch):
    """The device's name. Using the reference fails the test, unless it takes `fallbacks`."""
    kernel = hub_kernels.get_kernel("moe", device=request.param)
    assert request.param == kernel.native.DEVICE_TYPE, hub_kernels.explain("moe")

    def refuse(*args, **kwargs):
        raise AssertionError("the reference ran instead of the native kernel")

    if "fallbacks" not in request.fixturenames:
        monkeypatch.setattr(kernel.reference, "moe_experts", refuse)
        monkeypatch.setattr(kernel.reference, "transpose_experts", refuse)
    return request.param


@pytest.fixture
def kernel(device):
    return hub_kernels.get_kernel("moe", device=device)


@pytest.fixture
def fallbacks(kernel, monkeypatch):
    """Allows the reference, and collects the reasons that the kernel gives for using it."""
    reasons = []
    monkeypatch.setattr(kernel.fallback, "_handlers", [lambda op, reason: reasons.append(f"{op}: {reason}")])
    return reasons
