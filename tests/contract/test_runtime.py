"""The op runtime's own parts, the front, and what only a fresh process shows."""

import inspect
import pickle
import runpy
import weakref

import pytest
import torch

import hub_kernels
from hub_kernels import ops

from ..conftest import ROOT
from ..harness import reference_package, run_python

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def too_large(device):
    return torch.ones(1, 1, device=device, dtype=torch.bfloat16).expand(2**30, 2**20)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("way", ["eager", "compiled", "backward"])
def test_a_failed_allocation_is_an_out_of_memory_error(device, way):
    torch.compiler.reset()
    native = hub_kernels.get_kernel("rowwise", device=device).native
    ways = {
        "eager": ops.softmax,
        "compiled": torch.compile(ops.softmax, fullgraph=True, backend="aot_eager"),
        "backward": lambda x: native.softmax_backward(x, x),
    }
    with pytest.raises(torch.OutOfMemoryError) as caught:
        ways[way](too_large(device))
    assert pytest.importorskip("accelerate.utils.memory").should_reduce_batch_size(caught.value)
    assert ops.softmax(torch.zeros(1, 2, device=device)).tolist() == [[0.5, 0.5]]


@pytest.mark.parametrize("device", DEVICES)
def test_so_is_the_failed_copy_of_an_operand(device):
    weight = too_large(device).view(2**10, 2**20, 2**20)
    ids = torch.zeros(1, 1, dtype=torch.int64, device=device)
    with pytest.raises(torch.OutOfMemoryError):
        ops.moe_experts(weight[0, :1], weight, weight, ids, ids.float(), gated=False)


def test_another_cause_is_not_called_a_shortage(monkeypatch):
    """As after a fault of the device, when every allocation fails."""

    def fail(*args, **kwargs):
        raise RuntimeError("an illegal memory access was encountered")

    x = too_large("cpu")
    ops.softmax(x[:1, :1])
    monkeypatch.setattr(torch, "empty", fail)
    with pytest.raises(RuntimeError, match="illegal memory access") as caught:
        ops.softmax(x)
    assert not isinstance(caught.value, torch.OutOfMemoryError)


@pytest.mark.gpu
@pytest.mark.slow
def test_a_fault_of_the_device_is_not_called_a_shortage():
    script = """
import os, torch
from hub_kernels import ops
x = torch.ones(1, 1, device="cuda").expand(2**14, 2**14)
ops.softmax(x[:2, :2])
try:
    x[torch.tensor([2**20], device="cuda")].sum().item()
except RuntimeError:
    pass
try:
    ops.softmax(x)
except RuntimeError as error:
    print(isinstance(error, torch.OutOfMemoryError), "out of memory" in str(error), flush=True)
os._exit(0)
"""
    assert run_python("-c", script).endswith("False False\n")


def test_checks_run_once_for_each_signature():
    seen = []
    check = reference_package("moe")._runtime.checked_once(lambda *arguments: seen.append(arguments) or len(seen))
    x = torch.zeros(2, 3)
    different = [
        *((tensor, 1) for tensor in (x, x.T, x.half(), x.to("meta"), x.to_sparse(), None)),
        *((x, option) for option in (1.0, True, "1", (1,), (x,), (x.T,), ops.ClampedGate(1))),
    ]
    counts = list(range(1, len(different) + 1))
    assert [check(*arguments) for arguments in different * 2] == counts * 2
    assert check(torch.nn.Parameter(torch.ones(2, 3)), 1) == 1
    assert [check(x, [1]) for _ in range(2)] == [len(different) + 1, len(different) + 2]


def test_remembered_checks_keep_no_argument_alive():
    check = reference_package("moe")._runtime.checked_once(lambda *arguments: None)
    arguments = [torch.zeros(2), torch.nn.ReLU()]
    references = [weakref.ref(one) for one in arguments]
    check(arguments[0])
    check(*arguments)
    arguments.clear()
    assert [reference() for reference in references] == [None, None]


def test_the_front_is_written_from_the_kernels():
    pytest.importorskip("ruff")
    for path, text in runpy.run_path(str(ROOT / "tools/write_ops.py"))["modules"]().items():
        assert path.read_text() == text, f"{path.name} is out of date; run `make ops`"


def test_the_front_shows_signatures_and_docstrings():
    assert inspect.signature(ops.moe_experts).parameters["activation"].default == "silu"
    assert "top_k_index: [T, k]" in ops.moe_experts.__doc__
    assert pickle.loads(pickle.dumps(ops.moe_experts)) is ops.moe_experts


def test_a_returned_state_has_the_fronts_class():
    x, b, dt = torch.ones(1, 2, 1, 4), torch.ones(1, 2, 1, 1, 4), torch.ones(1, 2, 1)
    assert type(ops.mimo_scan(x, b, b, dt, -dt, return_state=True)[1]) is ops.MimoState


@pytest.mark.slow
def test_the_first_call_of_a_process_may_be_compiled():
    script = """
import torch, hub_kernels
x, b, dt = torch.randn(1, 5, 2, 4, requires_grad=True), torch.randn(1, 5, 1, 1, 4), torch.rand(1, 5, 2)
def run(x):
    y, state = hub_kernels.ops.mimo_scan(hub_kernels.ops.softmax(x), b, b, dt, -dt, return_state=True)
    return y.square().sum() + state.state.square().sum()
compiled = torch.compile(run, fullgraph=True, backend="eager")
torch.testing.assert_close(*(torch.autograd.grad(function(x), x) for function in (compiled, run)))
print(*(record.name for record in hub_kernels.loaded()))
"""
    assert run_python("-c", script) == "rowwise ssm\n"


def test_dynamo_cannot_mistake_one_packages_runtime_for_anothers():
    first, second = (hub_kernels.get_kernel(name, device="cpu")._runtime for name in ("moe", "rowwise"))
    assert first.check_tensor.__code__ != second.check_tensor.__code__
