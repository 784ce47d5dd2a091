"""The rules of `enable` and `disable` for models with Mamba-2 layers."""

import copy
import pickle
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from transformers.integrations.hub_kernels import use_kernel_func_from_hub_with_fallback
from transformers.models.mamba2 import modeling_mamba2

import hub_kernels
from hub_kernels.integrations.compat import undecorated
from hub_kernels.integrations.ssm import adapter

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


def with_setting(original, *args, **kwargs):
    return original(*args, **kwargs | {"D": 2 * kwargs["D"]})


def with_limit(original, *args, **kwargs):
    return original(args[0].clamp(max=4), *args[1:], **kwargs)


def with_weaker_state(original, state, *args, **kwargs):
    return original(state.mul_(0.9), *args, **kwargs)


@pytest.mark.parametrize(
    ("helper", "change"),
    [
        ("mamba2_chunk_scan", with_setting),
        ("mamba2_chunk_scan", with_limit),
        ("mamba2_selective_state_update", with_weaker_state),
        ("causal_conv1d_update", lambda original, *args, **kwargs: -original(*args, **kwargs)),
    ],
)
def test_a_later_transformers_changes_a_helper(helper, change, monkeypatch, caplog):
    monkeypatch.setattr(modeling_mamba2, helper, partial(change, getattr(modeling_mamba2, helper)))
    adapter._warn.cache_clear()
    hub_kernels.enable(model := stock())
    assert uses_ours(model) == [False]
    assert ("Mamba2Mixer", 2, None, "its stock code computes something else than the kernel") in hub_kernels.report(
        model
    )
    assert caplog.text.count("Mamba2Mixer keeps its stock code") == 1


@pytest.mark.skipif(not hasattr(modeling_mamba2, "mamba2_scan_forward"), reason="no helper gets the mixer")
@pytest.mark.parametrize(("scale", "is_ours"), [(1.0, True), (3.0, False), (torch.nn.Parameter(torch.ones(())), False)])
def test_a_new_setting_or_weight_counts_where_it_may_change_the_result(scale, is_ours, monkeypatch):
    scan, model = modeling_mamba2.mamba2_scan_forward, stock()

    def scaled(mixer, *args, **kwargs):
        return getattr(mixer, "scale", 1) * scan(mixer, *args, **kwargs)

    monkeypatch.setattr(modeling_mamba2, "mamba2_scan_forward", scaled)
    for mixer in mixers_of(model):
        mixer.scale = scale
    hub_kernels.enable(model)
    assert uses_ours(model) == [is_ours]


def test_the_probe_calls_no_installed_kernel(monkeypatch):
    """Older releases would hand its CPU tensors to mamba_ssm."""
    installed = mock.Mock(side_effect=RuntimeError("expected CUDA tensors"))
    monkeypatch.setitem(sys.modules, "for_gpus", SimpleNamespace(scan=installed))
    scan = use_kernel_func_from_hub_with_fallback("scan", "for_gpus")(undecorated(modeling_mamba2.mamba2_chunk_scan))
    monkeypatch.setattr(modeling_mamba2, "mamba2_chunk_scan", scan)
    hub_kernels.enable(model := stock())
    assert uses_ours(model) == [True] and not installed.called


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
assert not hub_kernels.loaded() and "peft" not in sys.modules
assert not any(name.endswith(("modeling_bamba", "modeling_zamba2")) for name in sys.modules)
late = stock("bamba")
with mock.patch.object(hub_kernels.ops, "mimo_scan", wraps=hub_kernels.ops.mimo_scan) as spy:
    assert error(early(ids).logits, expected) < 1e-5 and error(offloaded(ids).logits, expected) < 1e-5
    late(ids)
print(spy.call_count, *{kernel.origin for kernel in hub_kernels.loaded()})
"""


@pytest.mark.slow
def test_fresh_process_with_kernels_switched_off(monkeypatch):
    """Two models got the hooks of a device map before `enable`, and one's family is imported after it."""
    monkeypatch.chdir(Path(__file__).parents[2])
    assert run_python("-c", FRESH_PROCESS, HUB_KERNELS_DISABLE="1", HUB_KERNELS_STRICT="0") == "5 reference\n"
