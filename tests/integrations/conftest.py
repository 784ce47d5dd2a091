import pytest
import torch
import transformers

import hub_kernels
from hub_kernels.integrations.moe import forward

from ..moe.conftest import one_thread  # noqa: F401 (a fixture that every test uses)


@pytest.fixture(autouse=True)
def _quiet():
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    yield
    transformers.logging.set_verbosity(verbosity)


@pytest.fixture
def everywhere():
    """For tests that call `enable()` without a model."""
    yield
    hub_kernels.disable()


@pytest.fixture
def calls(monkeypatch):
    """The keyword arguments of each call of the op."""
    seen, op = [], forward.moe_experts

    def spy(*args, **kwargs):
        seen.append(kwargs)
        return op(*args, **kwargs)

    monkeypatch.setattr(forward, "moe_experts", spy)
    return seen


@pytest.fixture(
    params=[
        pytest.param(("cpu", torch.float32), id="cpu-float32"),
        pytest.param(("cpu", torch.bfloat16), id="cpu-bfloat16"),
        pytest.param(("cuda", torch.bfloat16), id="cuda-bfloat16", marks=pytest.mark.gpu),
    ]
)
def target(request, monkeypatch):
    """A device and a dtype, as arguments for `.to`. The test fails if the reference runs in place of native code."""

    def refuse(*args, **kwargs):
        pytest.fail("the reference ran in place of native code")

    monkeypatch.setattr(hub_kernels.get_kernel("moe", device=request.param[0]).reference, "moe_experts", refuse)
    return request.param
