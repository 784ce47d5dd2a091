from collections import Counter
from unittest import mock

import pytest
import torch
import transformers

import hub_kernels
from hub_kernels.integrations.moe import forward
from hub_kernels.integrations.mra import forward as mra_forward

from ..harness import native_device
from ..moe.conftest import one_thread  # noqa: F401 (a fixture that every test uses)
from ..mra.conftest import REFERENCES
from ..rowwise.conftest import REFERENCES as ROWWISE_REFERENCES
from .loss_places import place  # noqa: F401 (a fixture)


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


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """For MRA models. The test fails if the reference runs in place of native code."""
    return native_device("mra", request, REFERENCES)


@pytest.fixture
def fused_calls(monkeypatch):
    """The arguments of each call of the MRA op."""
    spy = mock.Mock(wraps=mra_forward.mra_attention)
    monkeypatch.setattr(mra_forward, "mra_attention", spy)
    return spy.call_args_list


@pytest.fixture(params=["cpu"])
def rowwise(request):
    """The native package. The test fails if one of its references runs."""
    return hub_kernels.get_kernel("rowwise", device=native_device("rowwise", request, ROWWISE_REFERENCES))


@pytest.fixture
def launches(rowwise, monkeypatch):
    """How often each op of a decoder's layers has run."""
    counts = Counter()

    def spy(name, op):
        def counted(*args, **kwargs):
            result = op(*args, **kwargs)
            counts[name] += 1
            return result

        return counted

    for name in ("rms_norm", "add_rms_norm", "rope", "gated_activation", "route"):
        monkeypatch.setattr(rowwise, name, spy(name, getattr(rowwise, name)))
    return counts
