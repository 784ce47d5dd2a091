import functools

import pytest
import torch
from transformers import AutoModelForCausalLM

import hub_kernels
from hub_kernels.integrations.packed.tensor import PackedTensor

from ..harness import native_device, one_thread, parametrize_devices  # noqa: F401 (a fixture that every test uses)
from ..integrations.conftest import _quiet  # noqa: F401 (likewise)
from . import checkpoints


def pytest_generate_tests(metafunc):
    parametrize_devices(metafunc, {"cpu": [torch.float32], "cuda": [torch.bfloat16]})


@pytest.fixture(autouse=True)
def _enabled():
    hub_kernels.enable()
    yield
    hub_kernels.disable()


@pytest.fixture
def device(request):
    native_device("gemm", request, ["packed.unpacked"])
    return native_device("moe", request, ["reference.moe_experts"])


@pytest.fixture
def never_unpacked(monkeypatch):
    """Call it once the kernels alone must read the packed weights."""
    return lambda: monkeypatch.setattr(PackedTensor, "unpacked", lambda weight: pytest.fail(f"{weight} was unpacked"))


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Gives a case's packed checkpoint and its twin, which no test may change."""
    return functools.cache(lambda name: checkpoints.write(tmp_path_factory.mktemp(name), checkpoints.CASES[name]))


def load(folder, device="cpu", dtype=torch.float32, **options):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map=device, **options)


def load_stock(folder, device="cpu", dtype=torch.float32):
    model = load(folder, device, dtype, experts_implementation="eager")
    hub_kernels.disable(model)
    return model


def packed_names(model):
    return {name for name, weight in model.named_parameters() if isinstance(weight, PackedTensor)}
