"""LoRA over packed weights, against PEFT's own code on their twins."""

import copy

import peft
import pytest
import torch
import transformers

import hub_kernels

from ..generation.cases import assert_near, forcing, generate, prompt, reason_of
from ..generation.conftest import seen  # noqa: F401 (a fixture)
from ..integrations.causal import assert_same_step, step
from ..integrations.compare import error
from ..integrations.families import tokens
from .checkpoints import FORMATS, WEIGHTS, assert_same_files
from .conftest import load, load_stock, packed_names

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def adapted(model, **options):
    usual = {"r": 4, "target_modules": ["q_proj", "o_proj"], "target_parameters": EXPERTS, "init_lora_weights": False}
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(**usual | options))


@pytest.mark.parametrize("case", FORMATS)
def test_a_step_has_the_twins_gradients(case, folders, device, dtype, never_unpacked):
    packed, twin = folders(case)
    never_unpacked()
    model, ids = adapted(load(packed, device, dtype)), tokens(device=device)
    got, expected = step(model, ids), step(adapted(load_stock(twin, device, dtype)), ids)
    if dtype == torch.float32:
        assert_same_step(got, expected)
    else:
        exact = step(adapted(load_stock(twin, device)), ids)
        ours, stock = (torch.tensor([error(one[name], exact[name]) for name in exact]) for one in (got, expected))
        assert ours.median() < 0.01 + 2 * stock.median()
    rows = [row for row in hub_kernels.report(model) if row.layer in ("ParamWrapper", "Linear") and row.kernel]
    assert {row.layer for row in rows} == {"ParamWrapper", "Linear"}


@pytest.mark.parametrize("case", ["mxfp4", "fp8"])
def test_pefts_own_code_gives_the_same(case, folders):
    model, stock = (adapted(load_stock(one)) for one in folders(case))
    assert_same_step(step(model, tokens()), step(stock, tokens()))
    assert packed_names(model)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_dropout": 0.5}])
def test_variants(options, folders):
    packed, twin = folders("dense")
    model, stock = (adapted(one, target_parameters=None, **options).train() for one in (load(packed), load_stock(twin)))
    steps = [step(one, tokens()) for one in (model, stock) if torch.manual_seed(0)]
    assert_same_step(*steps)


def test_generation_with_adapters_is_replayed(folders, device, dtype, never_unpacked, seen):  # noqa: F811
    packed, twin = folders("int4")
    never_unpacked()
    model, stock = adapted(load(packed, device, dtype)).eval(), adapted(load_stock(twin, device, dtype)).eval()
    expected = generate(stock, prompt(device))
    got = generate(model, prompt(device), logits_processor=[forcing(expected.sequences)])
    assert_near(torch.stack(got.logits), torch.stack(expected.logits), dtype)
    assert seen.launches >= 8, reason_of(model)


@pytest.mark.parametrize("case", FORMATS)
def test_the_trainer_lowers_the_loss(case, folders, device, dtype, never_unpacked, tmp_path):
    never_unpacked()
    model = adapted(load(folders(case)[0], device, dtype), init_lora_weights=True, task_type="CAUSAL_LM")
    rows = [{"input_ids": ids, "labels": ids} for ids in tokens()]
    settings = {"max_steps": 3, "learning_rate": 0.01, "logging_steps": 1, "gradient_checkpointing": True}
    settings |= {"use_cpu": device == "cpu", "bf16": dtype == torch.bfloat16, "disable_tqdm": True}
    trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **settings), train_dataset=rows)
    trainer.train()
    losses = [one["loss"] for one in trainer.state.log_history if "loss" in one]
    assert losses[2] < losses[1] < losses[0]
    assert (tmp_path / "checkpoint-3" / "adapter_model.safetensors").is_file()


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("case", FORMATS)
def test_merging_keeps_a_small_update(case, safe_merge, folders, tmp_path):
    packed, twin = folders(case)
    model, stock = (
        adapted(load(one), lora_alpha=0.1).merge_and_unload(safe_merge=safe_merge) for one in (packed, twin)
    )
    model.save_pretrained(tmp_path)
    hub_kernels.disable()
    saved, before = load(tmp_path), load(twin)
    assert not hasattr(saved.config, "quantization_config")
    for name, weight in stock.named_parameters():
        torch.testing.assert_close(saved.get_parameter(name), weight, rtol=1e-6, atol=1e-7)
        if name.endswith((*EXPERTS, "q_proj.weight")):
            assert error(weight, before.get_parameter(name)) > 1e-3


def test_experts_stay_packed_if_only_plain_layers_are_merged(folders, tmp_path):
    packed, twin = folders("mxfp4")
    model, stock = (adapted(load(one), target_parameters=None).merge_and_unload() for one in (packed, twin))
    model.save_pretrained(tmp_path)
    assert (tmp_path / WEIGHTS).stat().st_size == (packed / WEIGHTS).stat().st_size
    assert_near(load(tmp_path)(tokens()).logits, stock(tokens()).logits, torch.float32)


def test_transformers_own_adapter_methods(folders, tmp_path):
    packed, twin = folders("dense")
    model = load(packed)
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path)
    for other in (load(packed), load_stock(twin)):
        other.load_adapter(str(tmp_path))
        assert_near(other(tokens()).logits, model(tokens()).logits, torch.float32)


def test_unloading_leaves_the_checkpoint(folders, tmp_path):
    packed, _ = folders("nvfp4")
    peft.prepare_model_for_kbit_training(adapted(load(packed)).unload()).save_pretrained(tmp_path)
    assert_same_files(tmp_path, packed)


@pytest.mark.parametrize("case", ["mxfp4", "dense"])
def test_training_the_packed_weights_is_refused(case, folders, tmp_path):
    model = load(folders(case)[0])
    with pytest.raises(ValueError, match="attach trainable adapters"):
        transformers.Trainer(model, transformers.TrainingArguments(tmp_path, use_cpu=True))
    with pytest.raises(RuntimeError, match=r"add LoRA adapters .* model.dequantize\(\)"):
        copy.deepcopy(model).requires_grad_()(tokens())
    assert step(model.dequantize(), tokens()).keys() >= dict(model.named_parameters()).keys()
