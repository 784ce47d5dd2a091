"""Every test runs on the native `mra` build of its device, and with TF32 off unless it takes `tf32`."""

import pytest
import torch

import hub_kernels

from ..harness import fallbacks, native_device, one_thread, parametrize_devices  # noqa: F401 (two are fixtures)

DTYPES = dict.fromkeys(("cpu", "cuda"), (torch.float32, torch.bfloat16, torch.float16))
TILE_OPS = ("index_max", "mm_to_sparse", "sparse_dense_mm", "reduce_sum", "scatter")
REFERENCES = ["reference.mra_attention", "reference.mra_select_blocks", *(f"tile_reference.{op}" for op in TILE_OPS)]


def pytest_generate_tests(metafunc):
    parametrize_devices(metafunc, DTYPES)


@pytest.fixture
def device(request):
    return native_device("mra", request, REFERENCES)


@pytest.fixture
def kernel(device):
    return hub_kernels.get_kernel("mra", device=device)


@pytest.fixture(autouse=True)
def full_precision():
    """Sets both of torch's ways to ask for TF32 to their defaults, before and after."""

    def reset():
        torch.set_float32_matmul_precision("highest")
        for owner in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
            owner.fp32_precision = "none"

    reset()
    yield
    reset()


@pytest.fixture
def tf32(full_precision):
    torch.backends.cuda.matmul.allow_tf32 = True
