"""On the CPU, a recording stands in for each graph."""

import types

import pytest
import torch

import hub_kernels
from hub_kernels.integrations.generation import call, graph, shelf, step

from ..harness import native_device, one_thread, parametrize_devices  # noqa: F401 (a fixture that every test uses)
from ..integrations.conftest import _quiet  # noqa: F401 (likewise)
from . import stand_ins


def pytest_generate_tests(metafunc):
    parametrize_devices(metafunc, {"cpu": [torch.float32], "cuda": [torch.bfloat16]})


@pytest.fixture
def device(request):
    return native_device("attention", request, ["reference.decode"])


@pytest.fixture
def seen(device, monkeypatch):
    """The graphs that were captured, the launches of any, and on the CPU the layers in each launch of a product."""
    seen = types.SimpleNamespace(captures=0, launches=0, products=[])

    class Counted(stand_ins.Recording if device == "cpu" else graph.Graph):
        def __init__(self, work, device):
            seen.products.clear()
            super().__init__(work, device)
            seen.captures += 1

        def launch(self):
            seen.launches += 1
            super().launch()

    monkeypatch.setattr(step, "Graph", Counted)
    if device == "cpu":
        monkeypatch.setattr(graph, "obstacle_to_graphs", lambda device: "")
        monkeypatch.setattr(shelf, "_memory_of", lambda device: 2**32)
        monkeypatch.setattr(hub_kernels.get_kernel("gemm", device="cpu"), "few_rows", stand_ins.few_rows(seen.products))
    return seen


@pytest.fixture
def small_rings(monkeypatch):
    """A step has room for a few tokens only."""
    monkeypatch.setattr(call, "_LEAST_ROOM", 6)
    monkeypatch.setattr(call, "_ROUND", 4)
