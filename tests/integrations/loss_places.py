"""The devices and dtypes on which a switched model's loss is compared with stock's."""

import contextlib
import copy

import pytest
import torch

from .compare import error
from .losses import batch, counted, gradients, stock_lm, switched

CPU = pytest.param(("cpu", torch.float32), id="cpu-float32")
GPU = pytest.param(("cuda", torch.bfloat16), id="cuda-bfloat16", marks=pytest.mark.gpu)
in_all_dtypes = pytest.mark.parametrize(
    "place", [CPU, pytest.param(("cpu", torch.bfloat16), id="cpu-bfloat16"), GPU], indirect=True
)
trained_and_frozen = pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])
on_both_paths = pytest.mark.parametrize(("kernel", "path"), [("gemm", "fused"), ("rowwise", "rows")])


class Place:
    def __init__(self, device, dtype, counts):
        self.device, self.dtype, self.counts = device, dtype, counts

    def stock(self, *args, **kwargs):
        return stock_lm(*args, **kwargs).to(self.device, self.dtype)

    def batch(self, **changes):
        return batch(self.device) | changes

    def check(self, program, stock, kernels=("gemm",)):
        """`program(model)` gives tensors by name. Ours are about as near to float64's as stock's are."""
        models = switched(stock, kernels), copy.deepcopy(stock), copy.deepcopy(stock).double()
        got, rounded, exact = map(program, models)
        assert got.keys() == exact.keys()
        floor = 1e-5 if self.dtype == torch.float32 else 1e-2
        for name, expected in exact.items():
            assert expected.any() and (got[name].shape, got[name].dtype) == (expected.shape, rounded[name].dtype), name
            assert error(got[name], expected) <= floor + 2 * error(rounded[name], expected), name


@pytest.fixture(params=[CPU, GPU])
def place(request):
    with counted(request.param[0]) as counts:
        yield Place(*request.param, counts)


def step(inputs, context=contextlib.nullcontext):
    def program(model):
        with context():
            loss = model(**inputs)[0]
        loss.backward()
        return {"loss": loss} | gradients(model)

    return program
