"""Each example learns, saves what loads again, and resumes as if it had never stopped."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoTokenizer,
    BertConfig,
    DataCollatorForLanguageModeling,
    GPT2Config,
    RobertaConfig,
    RobertaForMaskedLM,
)

from hub_kernels import loader
from hub_kernels.models import XmcHead
from hub_kernels.ops import _dispatch

from .conftest import weights

KERNELS = {"moe": "moe", "mra": "mra", "mamba3": "ssm", "xmc": "gemm"}
LOADERS = {"moe": AutoModelForCausalLM, "mra": AutoModelForMaskedLM, "mamba3": AutoModelForCausalLM, "xmc": AutoModel}


@pytest.fixture(params=["moe", "moe --full", "mra", "mamba3", "xmc", "xmc texts"])
def example(request, tmp_path):
    """A name and its arguments."""
    if request.param != "xmc texts":
        return [*request.param.split(), "--tiny"]
    rows = [{"text": "abc"[row % 3] * (1 + row % 5), "labels": [row % 3, 40][: row % 7]} for row in range(24)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return ["xmc", "--tiny", "--data", tmp_path / "rows.jsonl"]


@pytest.fixture
def steady_masks(monkeypatch):
    """The Trainer collates a batch ahead, so a resumed run would draw other masks."""

    def mask(collator, ids, **options):
        hidden = ids % 5 == 0
        return ids.masked_fill(hidden, collator.tokenizer.mask_token_id), ids.masked_fill(~hidden, -100)

    monkeypatch.setattr(DataCollatorForLanguageModeling, "torch_mask_tokens", mask)


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_learns_on_the_native_kernel_and_loads_again(finetune, example, device, tmp_path, monkeypatch):
    name, folder = example[0], tmp_path / "out"
    monkeypatch.setattr(_dispatch, "_kernels", {})
    trainer = finetune(*example, "--max-steps", 48 if name == "xmc" else 16, "--logging-steps", 8, device=device)
    assert device == _dispatch._kernels[KERNELS[name], trainer.model.device]._runtime.DEVICE_TYPE
    assert losses(trainer)[-1] < losses(trainer)[0] - 0.1

    if isinstance(trainer.model, peft.PeftModel):
        loaded = peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=trainer.model.dtype)
    else:
        loaded = LOADERS[name].from_pretrained(folder)
    torch.testing.assert_close(loaded.to(device).state_dict(), trainer.model.state_dict(), rtol=0, atol=0)
    if name == "xmc":
        head = XmcHead(trainer.head.hidden_size, trainer.head.num_labels)
        head.load_state_dict(load_file(folder / "head.safetensors"))
        assert head.weight.any() and torch.equal(head.weight, trainer.head.weight.float().cpu())
    if trainer.processing_class is not None:
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert tokenizer.decode(tokenizer.encode("né 1863")) == "né 1863"


@pytest.mark.usefixtures("steady_masks")
def test_a_resumed_run_ends_with_the_same_bits(finetune, example, tmp_path):
    arguments = [*example, "--max-steps", 4, "--save-steps", 2]
    finetune(*arguments, folder="whole")
    shutil.copytree(tmp_path / "whole/checkpoint-2", tmp_path / "out/checkpoint-2")
    (tmp_path / "out/checkpoint-3").mkdir()  # cut short while it was being saved
    with pytest.raises(SystemExit):
        finetune(*arguments)
    assert not weights(tmp_path / "out")

    finetune(*arguments, "--resume", "--save-steps", 1)
    with pytest.raises(SystemExit, match="0"):  # Nothing is left to do.
        finetune(*arguments, "--resume")
    torch.testing.assert_close(weights(tmp_path / "out"), weights(tmp_path / "whole"), rtol=0, atol=0)
    assert not (tmp_path / "out/checkpoint-1").exists()


@pytest.mark.parametrize("name", ["moe", "mra", "mamba3"])
def test_gradient_accumulation_keeps_the_scale(finetune, name):
    arguments = [name, "--tiny", "--max-steps", 1, "--logging-steps", 1]
    whole = finetune(*arguments, folder="whole")
    halves = finetune(*arguments, "--per-device-train-batch-size", 2, "--gradient-accumulation-steps", 2)
    # MRA's masks and dropout are drawn anew.
    assert losses(halves) == pytest.approx(losses(whole), rel=0.05 if name == "mra" else 1e-5)


def test_a_saved_model_trains_on_the_users_json_lines(finetune, tmp_path, capsys):
    finetune("mamba3", "--tiny", "--max-steps", 1, folder="first")
    arguments = ["--model", tmp_path / "first", "--data", tmp_path / "data.jsonl", "--max-steps", 1]
    (tmp_path / "data.jsonl").write_text('{"text": "one"}\n{"text": "two"}\n')
    trainer = finetune("mamba3", *arguments)
    assert [trainer.processing_class.decode(row["input_ids"]) for row in trainer.train_dataset] == ["one</s>two</s>"]

    with pytest.raises(SystemExit):
        finetune("mra", *arguments, folder="other")
    assert "expected an MRA model, got a mamba3" in capsys.readouterr().err
    (tmp_path / "data.jsonl").write_text('{"text": "one"}\n{"txt": "two"}\n')
    with pytest.raises(SystemExit, match=r"data\.jsonl, line 2: expected a JSON object"):
        finetune("mamba3", *arguments, folder="other")


@pytest.mark.usefixtures("steady_masks")
def test_roberta_is_trained_as_a_longer_mra_model_and_resumed(finetune, with_tokenizer, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    roberta = RobertaForMaskedLM(RobertaConfig(vocab_size=260, max_position_embeddings=34, **sizes))
    with_tokenizer(roberta, "roberta")
    (tmp_path / "book.txt").write_text("Four score and seven years ago. " * 20)
    arguments = ["mra", "--model", tmp_path / "roberta", "--data", tmp_path / "book.txt", "--length", 96]
    arguments += ["--max-steps", 2, "--save-steps", 1]

    model = finetune(*arguments, folder="whole").model
    assert (model.config.model_type, model.config.max_position_embeddings) == ("mra", 96)
    assert 0 < (model.get_input_embeddings().weight - roberta.get_input_embeddings().weight).abs().max() < 1e-3
    finetune(*arguments, "--resume-from-checkpoint", tmp_path / "whole/checkpoint-1")
    torch.testing.assert_close(weights(tmp_path / "out"), weights(tmp_path / "whole"), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["mamba3", "xmc"])
def test_a_finished_run_learns_from_its_first_added_step(finetune, name, tmp_path):
    arguments = [name, "--tiny", "--logging-steps", 1, "--learning-rate", 0.003]
    finetune(*arguments, "--max-steps", 2)
    before = {key: value.clone() for key, value in weights(tmp_path / "out").items()}
    trainer = finetune(*arguments, "--max-steps", 3, "--resume")
    assert trainer.state.log_history[-2]["learning_rate"] == pytest.approx(0.001)
    moved = {key.split("/")[0] for key, value in weights(tmp_path / "out").items() if not value.equal(before[key])}
    assert moved == {key.split("/")[0] for key in before}


def test_an_earlier_head_keeps_its_labels(finetune, tmp_path, capsys):
    def data(label):
        (tmp_path / "rows.jsonl").write_text(json.dumps({"text": "one", "labels": [label]}))
        return "--data", tmp_path / "rows.jsonl", "--max-steps", 1

    first = finetune("xmc", "--tiny", *data(7), folder="first").head
    again = ["xmc", "--model", tmp_path / "first", "--head-learning-rate", 1e-9]
    torch.testing.assert_close(finetune(*again, *data(1)).head.weight, first.weight)
    with pytest.raises(SystemExit, match="line 1: expected label ids from 0 to 7"):
        finetune(*again, *data(8), folder="other")
    with pytest.raises(SystemExit):
        finetune(*again, *data(8), "--num-labels", 9, folder="other")
    assert "expected the 8 labels of the head" in capsys.readouterr().err


def test_mamba3_starts_from_a_config_and_resumes(finetune, saved, with_tokenizer, tmp_path):
    with_tokenizer(BertConfig(), "first")
    sizes = {"hidden_size": 32, "intermediate_size": 0, "num_hidden_layers": 1, "state_size": 16, "head_dim": 16}
    arguments = ["mamba3", "--tokenizer", tmp_path / "first", "--data", saved("abc " * 20, "a.txt"), "--length", 16]
    arguments += ["--max-steps", 2, "--save-steps", 1, "--config", saved(json.dumps(sizes), "sizes.json")]
    config = finetune(*arguments, folder="whole").model.config
    assert (config.hidden_size, config.vocab_size) == (32, 260)
    finetune(*arguments, "--resume-from-checkpoint", tmp_path / "whole/checkpoint-1")
    torch.testing.assert_close(weights(tmp_path / "out"), weights(tmp_path / "whole"), rtol=0, atol=0)

    saved(json.dumps({"d_model": 32, "n_layer": 1, "d_intermediate": 0, "ssm_cfg": {"layer": "Mamba3"}}), "sizes.json")
    assert finetune(*arguments, folder="authors").model.config.hidden_size == 32
    for fields, message in [({"vocab_size": 9}, "at least 260"), ({"model_type": "bert"}, "a Mamba-3 config")]:
        saved(json.dumps(sizes | fields), "sizes.json")
        with pytest.raises(SystemExit, match=message):
            finetune(*arguments, folder="other")


def test_a_model_without_experts_is_said_to_use_no_kernel(finetune, with_tokenizer, tmp_path, capsys, monkeypatch):
    finetune("moe", "--tiny", "--max-steps", 1, folder="first")
    assert "Kernel: none" not in capsys.readouterr().out
    with_tokenizer(AutoModelForCausalLM.from_config(GPT2Config(vocab_size=260, n_embd=8, n_layer=1, n_head=1)), "dense")
    monkeypatch.setattr(loader, "_outcomes", {})  # as in a new process
    finetune("moe", "--full", "--model", tmp_path / "dense", "--data", __file__, "--length", 8, "--max-steps", 1)
    assert "Kernel: none" in capsys.readouterr().out


def test_a_model_without_a_tokenizer_is_refused(finetune, tmp_path):
    BertConfig().save_pretrained(tmp_path / "bert")
    (tmp_path / "rows.jsonl").write_text('{"text": "one", "labels": [1]}')
    for model in ("bert", "absent"):
        with pytest.raises(SystemExit, match="expected a tokenizer"):
            finetune("xmc", "--model", tmp_path / model, "--data", tmp_path / "rows.jsonl")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("moe", "expected --model and --data"),
        ("moe --tiny --model gpt2", "--tiny in place of --model"),
        ("moe --tiny --length 1", "at least 8"),
        ("moe --tiny --max-step5 1", "unrecognized arguments"),
        ("moe --tiny --resume-from-checkpoint absent", "expected a checkpoint's folder"),
        ("moe --tiny --lora-rank 0", "at least 1"),
        ("moe --tiny --do-eval", "expected --eval-data"),
        ("mra --tiny --eval-strategy epoch", "expected --eval-data"),
        ("mamba3 --tiny --do-predict", "writes no predictions"),
        ("mamba3 --tiny --config config.json", "without --model or --tiny"),
        ("mra --tiny --label-columns tag", "expected --classify"),
        ("xmc --tiny --load-best-model-at-end --save-strategy no", "without its head"),
        ("xmc --tiny --num-labels 0", "at least 1"),
        ("mra --tiny --length 5000", "at most the model's 4096"),
        ("xmc --tiny --gradient-accumulation-steps 2", "no gradient accumulation"),
    ],
)
def test_wrong_options_are_explained(finetune, capsys, arguments, message):
    with pytest.raises(SystemExit):
        finetune(*arguments.split())
    assert message in capsys.readouterr().err
