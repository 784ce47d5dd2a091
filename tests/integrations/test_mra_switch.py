"""The rules of `enable` and `disable` for MRA models."""

import copy
import inspect
import pickle
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from transformers.models.mra import modeling_mra

import hub_kernels
from hub_kernels.integrations.mra import adapter, forward

from ..harness import run_python
from .compare import enable_without_a_trace, error
from .families import tiny_lm
from .mra_models import batch, fused, no_stock_kernel, tiny_mra  # noqa: F401 (one is a fixture)

pytestmark = pytest.mark.usefixtures("everywhere")


def uses_ours(*models):
    def one(model):
        with mock.patch.object(forward, "mra_attention", wraps=forward.mra_attention) as spy:
            model(**batch([64]))
        return {0: False, 2: True}[spy.call_count]

    return [one(model) for model in models]


def test_models_loaded_before_and_after_are_switched_and_restored(tmp_path):
    early = tiny_mra()
    early.save_pretrained(tmp_path)
    stock = early(**batch([64])).logits
    for _ in range(2):
        hub_kernels.enable()
        late = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path)
        assert uses_ours(early, late) == [True, True]
        hub_kernels.disable()
        assert uses_ours(early, late, tiny_mra()) == [False, False, False]
    assert torch.equal(early(**batch([64])).logits, stock)


def test_one_model_is_switched_on_while_the_rest_stay_off():
    model, other = tiny_mra(), tiny_mra()
    hub_kernels.enable(torch.nn.ModuleList([model]))
    twin = copy.deepcopy(model)
    assert uses_ours(model, twin, other, tiny_mra()) == [True, True, False, False]
    hub_kernels.disable(model)
    assert uses_ours(model, twin) == [False, True]
    hub_kernels.disable()
    assert uses_ours(twin) == [False]


def test_one_model_is_switched_off_while_the_rest_stay_on():
    hub_kernels.enable()
    model, other = tiny_mra(), tiny_mra()
    hub_kernels.disable(model)
    assert uses_ours(model, copy.deepcopy(model), other, tiny_mra()) == [False, False, True, True]
    hub_kernels.enable()
    assert uses_ours(model) == [True]


def test_a_layer_that_is_switched_off_gets_the_stock_mask():
    stock, masks = tiny_mra("MraModel"), []
    mixed = fused(stock)
    hub_kernels.disable(mixed.encoder.layer[1])
    for model in (stock, mixed):
        model.encoder.layer[1].register_forward_pre_hook(lambda _, args: masks.append(args[1]))
        model(**batch([64, 9]))
    torch.testing.assert_close(*masks)


@pytest.mark.parametrize("kernel", ["moe", "mra"])
def test_only_the_named_kernel_is_used(kernel):
    hub_kernels.enable(kernels=[kernel])
    assert uses_ours(tiny_mra()) == [kernel == "mra"]
    assert (tiny_lm().config._experts_implementation == "hub_kernels") == (kernel == "moe")


def test_a_subclass_and_a_changed_budget():
    class Mine(transformers.MraModel):
        pass

    model, inputs = fused(Mine(tiny_mra().config).eval()), batch([128])
    before = model(**inputs)[0]
    model.encoder.layer[0].attention.self.num_block = 1
    assert error(model(**inputs)[0], before) > 0.05


def test_saved_files_and_pickles_hold_no_trace(tmp_path):
    model = tiny_mra()
    data = enable_without_a_trace(model, tmp_path)
    assert uses_ours(model, pickle.loads(data)) == [True, False]
    hub_kernels.enable()
    assert uses_ours(pickle.loads(data)) == [True]


def test_trainer_still_finds_the_names_of_the_arguments():
    assert {"input_ids", "token_type_ids"} <= inspect.signature(fused(tiny_mra("MraModel")).forward).parameters.keys()


def test_the_stock_kernel_is_not_fetched_while_enabled(monkeypatch, caplog):
    for name in ("is_torch_cuda_available", "is_cuda_platform", "is_ninja_available"):
        monkeypatch.setattr(modeling_mra, name, lambda: True)
    first_step_of_a_fetch = mock.Mock(return_value=False)
    monkeypatch.setattr(modeling_mra, "is_kernels_available", first_step_of_a_fetch)
    monkeypatch.setattr(adapter, "_skipped_stock_kernel", False)
    hub_kernels.enable()
    model = tiny_mra()
    assert not first_step_of_a_fetch.called
    assert "returns zeros" not in caplog.text
    hub_kernels.disable()
    assert "returns zeros" in caplog.text
    assert uses_ours(model, tiny_mra()) == [False, False]
    assert first_step_of_a_fetch.called


def test_padding_without_a_mask_still_warns(monkeypatch):
    monkeypatch.setattr(transformers.modeling_utils.logger, "warning_once", warn := mock.Mock())
    fused(tiny_mra())(batch([64, 9])["input_ids"])
    assert "attention_mask" in warn.call_args.args[0]


FRESH_PROCESS = """
import sys, hub_kernels
hub_kernels.enable, hub_kernels.ops
assert "transformers" not in sys.modules

import accelerate, torch
from tests.integrations.mra_models import batch, modeling_mra, run, run_exact, tiny_mra, assert_close

modeling_mra.is_torch_cuda_available = lambda: False
torch.set_num_threads(1)
model, hooked = (tiny_mra("MraModel", num_hidden_layers=1, block_per_row=4) for _ in range(2))
inputs = batch([64, 64])
expected = run_exact(model, inputs)
accelerate.hooks.add_hook_to_module(hooked.encoder.layer[0].attention.self, accelerate.hooks.ModelHook())
compiled = torch.compile(model, backend="eager")
compiled(**inputs)
hub_kernels.enable()
assert not hub_kernels.loaded()
assert_close(run(model, inputs, compiled), expected)
assert_close(run(hooked, inputs), expected)
print(*(kernel.origin for kernel in hub_kernels.loaded()))
"""


def test_fresh_process_with_kernels_switched_off(monkeypatch):
    """Its models were compiled, or given the hooks of a device map, before the first `enable`."""
    monkeypatch.chdir(Path(__file__).parents[2])
    assert run_python("-c", FRESH_PROCESS, HUB_KERNELS_DISABLE="1", HUB_KERNELS_STRICT="0") == "reference\n"
