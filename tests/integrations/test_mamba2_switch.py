"""The rules of `enable` and `disable` for models with Mamba-2 layers."""

import copy
import pickle
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

import hub_kernels

from ..harness import run_python
from .compare import enable_without_a_trace
from .families import tokens
from .mamba2_models import mixers_of, stock


def uses_ours(*models):
    def one(model):
        with mock.patch.object(hub_kernels.ops, "mimo_scan", wraps=hub_kernels.ops.mimo_scan) as spy:
            model(tokens())
        return {0: False, len(mixers_of(model)): True}[spy.call_count]

    return [one(model) for model in models]


def test_models_loaded_before_and_after_are_switched_and_restored(everywhere, tmp_path):
    early, kept_off = stock(), stock("bamba")
    early.save_pretrained(tmp_path)
    expected = early(tokens()).logits
    hub_kernels.enable()
    hub_kernels.disable(kept_off)
    late = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert uses_ours(early, late, kept_off, copy.deepcopy(kept_off)) == [True, True, False, False]
    hub_kernels.enable(kernels="ssm")
    assert uses_ours(kept_off) == [True]
    hub_kernels.enable(late)
    hub_kernels.disable()
    assert uses_ours(early, late, kept_off) == [False, False, False]
    assert torch.equal(early(tokens()).logits, expected)


def test_one_model_is_switched_on_while_the_rest_stay_off():
    model, other = stock(), stock()
    hub_kernels.enable(other, kernels=["moe", "mra"])
    hub_kernels.enable(torch.nn.ModuleList([model]))
    twin = copy.deepcopy(model)
    assert uses_ours(model, twin, other) == [True, True, False]
    hub_kernels.disable(model)
    assert uses_ours(model, twin) == [False, True]


def test_saved_files_and_pickles_hold_no_trace(tmp_path):
    model = stock()
    data = enable_without_a_trace(model, tmp_path)
    assert uses_ours(model, pickle.loads(data)) == [True, False]


FRESH_PROCESS = """
import gc, sys, accelerate, torch, hub_kernels
from unittest import mock
from tests.integrations.compare import error
from tests.integrations.mamba2_models import mixers_of, stock

torch.set_num_threads(1)
early, ids = stock(), torch.arange(18).view(2, 9)
expected = early(ids).logits
for module in (early, early.backbone, *mixers_of(early)):
    accelerate.hooks.add_hook_to_module(module, accelerate.hooks.ModelHook())
offloaded = accelerate.cpu_offload(stock(), "cpu")
gc.freeze()
hub_kernels.enable()
assert not hub_kernels.loaded()
assert not any(name.endswith(("modeling_bamba", "modeling_zamba2")) for name in sys.modules)
late = stock("bamba")
with mock.patch.object(hub_kernels.ops, "mimo_scan", wraps=hub_kernels.ops.mimo_scan) as spy:
    assert error(early(ids).logits, expected) < 1e-5 and error(offloaded(ids).logits, expected) < 1e-5
    late(ids)
print(spy.call_count, *(kernel.origin for kernel in hub_kernels.loaded()))
"""


@pytest.mark.slow
def test_fresh_process_with_kernels_switched_off(monkeypatch):
    """Two models got the hooks of a device map before `enable`, and one's family is imported after it."""
    monkeypatch.chdir(Path(__file__).parents[2])
    assert run_python("-c", FRESH_PROCESS, HUB_KERNELS_DISABLE="1", HUB_KERNELS_STRICT="0") == "5 reference\n"
