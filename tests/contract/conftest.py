"""The contract of every op, tested on the example calls of every shipped kernel. A new op needs no line here."""

import pytest
import torch

from ..harness import fallbacks, one_thread  # noqa: F401 (fixtures)
from .subjects import Subject, all_calls

MARKS = {"cpu": [], "cuda": [pytest.mark.gpu]}


def pytest_generate_tests(metafunc):
    """`subject` is each example call, `differentiable` each that has a gradient, and `op` each op's first."""
    marked = metafunc.definition.get_closest_marker
    devices = ["cuda"] if marked("gpu") else ["cpu"] if marked("cpu_only") else ["cpu", "cuda"]
    if "subject" in metafunc.fixturenames:
        calls = all_calls()
        if "differentiable" in metafunc.fixturenames:
            calls = [call for call in calls if call.has_gradient]
        if "op" in metafunc.fixturenames:
            calls = [call for call in calls if call.is_first]
        cases = [
            pytest.param((device, call), marks=MARKS[device], id=f"{device}-{call.op}-{call.number}")
            for device in devices
            for call in calls
        ]
        metafunc.parametrize("subject", cases, indirect=True)


@pytest.fixture
def subject(request, monkeypatch):
    """A fallback fails the test, unless that takes `fallbacks`."""
    subject = Subject(*request.param)
    assert subject.device == subject.kernel._runtime.DEVICE_TYPE
    monkeypatch.setattr(subject.kernel._runtime.fallback, "_handlers", [lambda *words: pytest.fail(" ".join(words))])
    torch.compiler.reset()
    return subject


@pytest.fixture
def differentiable(subject):
    return subject


@pytest.fixture
def op(subject):
    return subject


@pytest.fixture
def kernel(subject):
    return subject.kernel
