"""A switched model in another process: in a spawned worker, or as an exported program."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import hub_kernels

from ..harness import HUNG_SECONDS, run_python
from .compare import error
from .families import tiny_lm, tokens
from .mamba2_models import stock, switched


@torch.no_grad()
def logits_and_kernels(model):
    return model(tokens()).logits.numpy(), {row.kernel for row in hub_kernels.report(model)} & {"moe", "ssm"}


def enabled(model):
    hub_kernels.enable(model)
    return model


@pytest.mark.slow
def test_a_spawned_worker_keeps_each_models_choice():
    models = [enabled(tiny_lm()), tiny_lm(), switched(stock()), stock(), tiny_lm(experts_implementation="hub_kernels")]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        there = list(pool.map(logits_and_kernels, models, timeout=HUNG_SECONDS))
    assert [kernels for _, kernels in there] == [{"moe"}, set(), {"ssm"}, set(), {"moe"}]
    for model, (logits, _) in zip(models, there, strict=True):
        assert error(torch.from_numpy(logits), model(tokens()).logits) < 1e-6


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


LOADER = """
import sys, torch, hub_kernels
hub_kernels.enable()
ids, expected = torch.load(sys.argv[1] + "/example.pt")
torch.testing.assert_close(torch.export.load(sys.argv[1] + "/model.pt2").module()(ids), expected)
print(*(kernel.name for kernel in hub_kernels.loaded()))
"""


@pytest.mark.slow
@torch.no_grad()
def test_an_exported_model_loads_in_a_new_process(tmp_path):
    model = Logits(switched(stock()))
    torch.save((tokens(), model(tokens())), tmp_path / "example.pt")
    torch.export.save(torch.export.export(model, (tokens(),)), tmp_path / "model.pt2")
    assert run_python("-c", LOADER, str(tmp_path)) == "ssm\n"


def test_an_op_of_another_build_is_refused_with_advice():
    enabled(tiny_lm())
    with pytest.raises(hub_kernels.KernelError, match=r"expected the build _moe_cpu_0123.*export the model again"):
        torch.ops._moe_cpu_0123.forward  # noqa: B018
    assert not hasattr(torch.ops._unknown_cpu_0123, "forward")


@pytest.mark.parametrize("with_gradients", [False, True])
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_layer_runs_and_refuses_a_backward_pass(with_gradients, strict):
    model = switched(stock())
    mixer, hidden = model.backbone.layers[0].mixer, torch.randn(2, 9, 32)
    with torch.set_grad_enabled(with_gradients):
        program = torch.export.export(mixer, (hidden,), strict=strict).module()
    out = program(hidden)
    assert error(out, mixer(hidden)) < 1e-6
    with pytest.raises(RuntimeError, match=re.escape("export the model after hub_kernels.disable(model)")):
        out.sum().backward()
