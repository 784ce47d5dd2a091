"""On both devices, a step is captured after three eager ones."""

import types

import pytest
import torch

from hub_kernels.integrations.generation import call, step

from ..harness import native_device, one_thread, parametrize_devices  # noqa: F401 (a fixture that every test uses)
from ..integrations.conftest import _quiet  # noqa: F401 (likewise)


def pytest_generate_tests(metafunc):
    parametrize_devices(metafunc, {"cpu": [torch.float32], "cuda": [torch.bfloat16]})


@pytest.fixture
def device(request):
    return native_device("attention", request, ["reference.decode"])


@pytest.fixture
def seen(device, monkeypatch):
    """How many graphs were captured, and how often any was launched."""
    seen, name = types.SimpleNamespace(captures=0, launches=0), "Recording" if device == "cpu" else "Graph"

    class Counted(getattr(step, name)):
        def __init__(self, work, device):
            super().__init__(work, device)
            seen.captures += 1

        def launch(self):
            seen.launches += 1
            super().launch()

    monkeypatch.setattr(step, name, Counted)
    monkeypatch.setitem(call._EAGER_STEPS, "cpu", 3)
    return seen


@pytest.fixture
def small_rings(monkeypatch):
    """A step has room for a few tokens only."""
    monkeypatch.setattr(call, "_LEAST_ROOM", 6)
    monkeypatch.setattr(call, "_ROUND", 4)
