"""The rules of `enable` and `disable`."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch.testing._internal.two_tensor import TwoTensor
from transformers import AutoModelForCausalLM
from transformers.integrations import finegrained_fp8, moe

import hub_kernels
from hub_kernels.integrations.moe.forward import STOCK_DEFAULT

from .compare import error, layer_inputs
from .families import experts_of, tiny_config, tiny_lm, tokens

pytestmark = pytest.mark.usefixtures("everywhere")
OURS = "hub_kernels"


def used(model):
    (name,) = {experts.config._experts_implementation for experts in experts_of(model)}
    return name


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tiny_lm().save_pretrained(path)
    return path


def test_models_loaded_afterwards_use_the_kernel(folder, calls):
    expected = AutoModelForCausalLM.from_pretrained(folder)(tokens()).logits
    assert not calls
    hub_kernels.enable()
    model = AutoModelForCausalLM.from_pretrained(folder)
    assert model.get_experts_implementation() == {"": OURS}
    assert error(model(tokens()).logits, expected) < 1e-5
    assert len(calls) == 2


@pytest.mark.parametrize("name", ["eager", "batched_mm", "grouped_mm", STOCK_DEFAULT, OURS])
def test_a_name_that_was_asked_for_wins(folder, name):
    hub_kernels.enable()
    models = [AutoModelForCausalLM.from_pretrained(folder, experts_implementation=name)]
    models += [AutoModelForCausalLM.from_config(tiny_lm().config, experts_implementation=name)]
    hub_kernels.enable()
    assert [used(model) for model in models] == [name, name]
    hub_kernels.disable()
    assert [used(model) for model in models] == [name, name]


def test_disable_restores_every_model_and_config():
    hub_kernels.enable()
    hub_kernels.enable()
    model, orphan, eager = tiny_lm(), tiny_lm().config, tiny_lm(experts_implementation="eager")
    hub_kernels.enable(eager)
    hub_kernels.enable(eager)
    twin = copy.deepcopy(eager)
    assert used(model) == used(eager) == used(twin) == OURS
    for _ in range(2):
        hub_kernels.disable()
        assert used(model) == used(tiny_lm()) == used(type(model)(orphan)) == STOCK_DEFAULT
        assert used(eager) == used(twin) == "eager"
    hub_kernels.enable()
    assert (used(model), used(eager)) == (OURS, "eager")


def test_one_model_is_switched_off_while_the_rest_stay_on(calls):
    hub_kernels.enable()
    model, named = tiny_lm(), tiny_lm(experts_implementation=OURS)
    twin = copy.deepcopy(model)
    for off in (twin, twin, named):
        hub_kernels.disable(off)
        off(tokens())
    assert not calls
    assert used(twin) == used(named) == STOCK_DEFAULT
    assert used(model) == used(tiny_lm()) == OURS


def test_one_model_is_switched_on_while_the_rest_stay_off():
    model, other = tiny_lm(), tiny_lm()
    hub_kernels.enable(torch.nn.ModuleList([model]), kernels=["moe"])
    assert (used(model), used(other), used(tiny_lm())) == (OURS, STOCK_DEFAULT, STOCK_DEFAULT)


def test_a_later_choice_outlives_disable():
    hub_kernels.enable()
    model = tiny_lm()
    model.set_experts_implementation("batched_mm")
    hub_kernels.disable()
    assert used(model) == "batched_mm"


def test_a_subclass_of_the_users_is_switched():
    class Mine(transformers.Qwen3MoeForCausalLM):
        pass

    hub_kernels.enable()
    assert used(Mine(tiny_config(transformers.Qwen3MoeConfig))) == OURS


def test_composite_model(calls):
    def build(**options):
        text = tiny_config(transformers.Qwen3VLMoeTextConfig).to_dict()
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
        config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
        return transformers.AutoModelForImageTextToText.from_config(config, **options)

    stock = build().get_experts_implementation()
    hub_kernels.enable()
    model = build()
    model(input_ids=tokens())
    assert len(calls) == 2
    assert used(build(experts_implementation={"text_config": "eager"})) == "eager"
    hub_kernels.disable(model)
    assert model.get_experts_implementation() == stock


def test_dense_models_have_no_experts_to_switch(calls):
    def build():
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(tiny_config(transformers.LlamaConfig)).eval()

    stock = build()
    expected = stock(tokens()).logits
    hub_kernels.enable(kernels="moe")
    model = build()
    with pytest.warns(UserWarning, match="switched no layer"):
        hub_kernels.enable(model, kernels="moe")
    assert torch.equal(model(tokens()).logits, expected)
    hub_kernels.enable(model)
    assert error(model(tokens()).logits, expected) < 1e-5
    assert model.get_experts_implementation() == {"": "eager"}
    assert not calls


def test_saved_files_and_pickles_hold_no_trace(folder, tmp_path):
    hub_kernels.enable()
    model = tiny_lm()
    model.save_pretrained(tmp_path)
    for path in folder.iterdir():
        assert (tmp_path / path.name).read_bytes() == path.read_bytes()
    data = pickle.dumps(model)
    assert b"hub_kernels" not in data
    restored = pickle.loads(data)
    assert (used(model), used(restored)) == (OURS, STOCK_DEFAULT)
    assert error(restored(tokens()).logits, model(tokens()).logits) < 1e-5


def test_fp8_experts_keep_their_stock_function(monkeypatch):
    registry = finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS
    monkeypatch.setitem(registry._global_mapping, STOCK_DEFAULT, lambda *args: "stock")
    config = transformers.FineGrainedFP8Config(weight_block_size=(8, 8))
    hub_kernels.enable()
    model = finegrained_fp8.replace_with_fp8_linear(tiny_lm(), quantization_config=config)
    transformers.quantizers.AutoHfQuantizer.from_config(config, pre_quantized=False).postprocess_model(model)
    assert used(model) == STOCK_DEFAULT
    assert experts_of(model)[0](None, None, None) == "stock"
    hub_kernels.enable()
    hub_kernels.enable(model)
    assert used(model) == STOCK_DEFAULT


def test_weights_that_are_wrapped_later_take_the_stock_function(monkeypatch):
    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, STOCK_DEFAULT, lambda *args: "stock")
    model = tiny_lm()
    hub_kernels.enable(model)
    experts = experts_of(model)[0]
    inputs = layer_inputs(experts)
    experts.down_proj = torch.nn.Parameter(TwoTensor(experts.down_proj.data, experts.down_proj.data))
    assert experts(*inputs) == "stock"


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"kernels": ["moe", "meo"]}, ValueError, "'meo', which is unknown"),
        ({"kernels": "gem"}, ValueError, "'gem', which is unknown"),
        ({"kernels": 3}, TypeError, "list of names"),
        ({"model": "moe"}, TypeError, "expected a model"),
    ],
)
def test_bad_arguments_change_nothing(arguments, kind, message):
    with pytest.raises(kind, match=message):
        hub_kernels.enable(**arguments)
    assert used(tiny_lm()) == STOCK_DEFAULT


FRESH_PROCESS = """
import gc, torch, hub_kernels
from families import tiny_lm, tokens

early, eager = tiny_lm(), tiny_lm(experts_implementation="eager")
gc.freeze()
hub_kernels.enable()
model = tiny_lm()
assert not hub_kernels.loaded()
with torch.no_grad():
    got = torch.compile(early, fullgraph=True, backend="eager")(tokens(), use_cache=False).logits
    torch.testing.assert_close(got, eager(tokens()).logits)
    torch.testing.assert_close(model(tokens()).logits, got)
print(*(each.config._experts_implementation for each in (early, eager, model)))
print(*{kernel.origin for kernel in hub_kernels.loaded()})
"""


def test_fresh_process_with_kernels_switched_off():
    paths = [str(Path(__file__).parent), str(Path(hub_kernels.__file__).parents[1]), *sys.path]
    env = os.environ | {"HUB_KERNELS_DISABLE": "1", "HUB_KERNELS_STRICT": "0", "PYTHONPATH": os.pathsep.join(paths)}
    done = subprocess.run([sys.executable, "-c", FRESH_PROCESS], env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    # Only "auto" is sure to be a default in a model that was loaded before the first `enable`.
    early = OURS if STOCK_DEFAULT == "auto" else STOCK_DEFAULT
    assert done.stdout.splitlines() == [f"{early} eager {OURS}", "reference"]
    assert ("hub_kernels.enable(model)" in done.stderr) == (early != OURS)
