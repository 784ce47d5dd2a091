"""`hub-kernels demo mra`, on tiny models."""

import json
import re
from unittest import mock

import pytest
import tokenizers
import torch
import transformers
import typer
from transformers.models.mra import modeling_mra
from typer.testing import CliRunner

from hub_kernels import ops
from hub_kernels.cli.demo import demo
from hub_kernels.demo import mra_model as demo_mra_model
from hub_kernels.demo.mra_text import PASSAGE
from hub_kernels.integrations.mra import forward

from .harness import one_thread  # noqa: F401 (a fixture)
from .integrations.mra_models import no_stock_kernel  # noqa: F401 (a fixture)
from .test_demo import _offline, assert_error, assert_random_weights  # noqa: F401 (one is a fixture)

WORDS = ["<s>", "<pad>", "</s>", "<mask>", "<unk>", *sorted(set(PASSAGE.split()))]
SIZES = {"vocab_size": len(WORDS), "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.2}
SIDES = ("stock", "stock_on_our_ops", "ours", "exact")


def run(*arguments):
    app = typer.Typer()
    app.command()(demo)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def save(folder, kind="RobertaForMaskedLM", **changes):
    """A model of 128 positions, whose default budget is all blocks."""
    torch.manual_seed(0)
    kind = getattr(transformers, kind)
    positions = {"max_position_embeddings": 128 if kind.config_class is transformers.MraConfig else 130}
    kind(kind.config_class(**SIZES | positions | changes)).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"cls_token": "<s>", "sep_token": "</s>", "mask_token": "<mask>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    monkeypatch.setattr(
        demo_mra_model, "_RANDOM_MODEL", SIZES | demo_mra_model._RANDOM_MODEL | {"num_hidden_layers": 1}
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["RobertaForMaskedLM", "MraForMaskedLM"])
def test_the_model_picks_the_demo(tmp_path, kind, device):
    report = json.loads(run("--model", save(tmp_path, kind), "--device", device, "--json").stdout)
    assert (report["kernel"]["name"], report["dtype"], report["random_weights"]) == ("mra", "float32", False)
    assert report["kernel"]["origin"] != "reference"
    assert (report["tokens"], report["masked_tokens"], report["exact_blocks"], report["blocks"]) == (128, 18, 16, 16)
    stock, five_ops, ours, exact = (report[side] for side in SIDES)
    for side in (five_ops, ours):
        assert side["fill"] == exact["fill"] in WORDS
        assert side["loss"] == pytest.approx(exact["loss"], abs=1e-4)
    assert abs(stock["loss"] - exact["loss"]) > 0.01
    assert all(report[side]["seconds"] > 0 for side in SIDES)


def test_the_report_names_the_build_that_ran(tmp_path, monkeypatch):
    ops.mra_attention(*torch.zeros(3, 1, 1, 32, 8), num_blocks=1)  # the op keeps the build of its first call
    arguments = ("--model", save(tmp_path), "--device", "cpu", "--json")
    with monkeypatch.context() as switched_off:
        switched_off.setenv("HUB_KERNELS_DISABLE", "1")
        assert json.loads(run(*arguments).stdout)["kernel"]["origin"] == "reference"
    assert json.loads(run(*arguments).stdout)["kernel"]["origin"] != "reference"


def test_a_long_model_is_filled_with_the_passage(tmp_path):
    report = json.loads(run("--model", save(tmp_path, "MraForMaskedLM", max_position_embeddings=1030), "--json").stdout)
    assert (report["tokens"], report["exact_blocks"], report["blocks"]) == (1024, 128, 1024)
    assert report["ours"]["loss"] == pytest.approx(report["stock_on_our_ops"]["loss"], abs=1e-3)


def test_the_masks_are_where_the_cloze_says(tmp_path):
    twins = demo_mra_model.load(str(save(tmp_path)), torch.device("cpu"), torch.float32)
    cloze = twins.cloze("A <mask> begins")
    tokens = cloze.tokens[0]
    assert (tokens == 3).nonzero().flatten().tolist() == sorted([*cloze.hidden.tolist(), cloze.gap])
    words = [WORDS[token] for token in tokens.index_put((cloze.hidden,), cloze.answers)]
    assert words == ["<s>", *PASSAGE.split()[:121], "</s>", "</s>", "A", "<mask>", "begins", "</s>"]


def test_a_wrong_kernel_shows_in_the_loss(tmp_path, monkeypatch):
    monkeypatch.setattr(forward, "mra_attention", lambda q, *args, **kwargs: torch.zeros_like(q))
    report = json.loads(run("--model", save(tmp_path), "--json").stdout)
    assert report["ours"]["loss"] == report["stock"]["loss"] != report["exact"]["loss"]


def test_the_table_says_where_stock_fails_and_prints_text_as_text(tmp_path):
    shown = run("mra", "--model", save(tmp_path), "--dtype", "bfloat16", "--prompt", "[/red] <mask> \x1b[2J").stdout
    assert r"[/red] <mask> \x1b[2J" in shown
    assert "stock MRA fails: " in shown
    assert re.search(r"hub-kernels .*%\).* ms", shown)


def test_the_stock_kernel_is_not_fetched(monkeypatch):
    for name in ("is_torch_cuda_available", "is_cuda_platform", "is_ninja_available"):
        monkeypatch.setattr(modeling_mra, name, lambda: True)
    monkeypatch.setattr(modeling_mra, "load_cuda_kernels", fetch := mock.Mock())
    assert run("mra").exit_code == 0
    assert not fetch.called
    assert modeling_mra.mra_cuda_kernel is None


@pytest.mark.parametrize("choice", [["mra"], ["--model", "FacebookAI/roberta-base"], ["--model", "org/mra-base"]])
def test_offline_mode_uses_random_weights(choice):
    result = run(*choice, "--json")
    assert_random_weights(result, "HF_HUB_OFFLINE")
    assert json.loads(result.stdout)["kernel"]["name"] == "mra"


def test_the_plain_demo_is_moe_and_points_here():
    shown = run("--max-new-tokens", 2).stdout
    assert re.search("Kernel +moe", shown)
    assert "hub-kernels demo mra" in shown.splitlines()[-1]


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        ({}, ["--prompt", "no gap"], "expected one <mask> in --prompt, got 0"),
        ({}, ["--prompt", "<mask>" + " river" * 61], "at most half the model's 128 tokens, got 66"),
        ({}, ["--max-new-tokens", 3], "leave out --max-new-tokens"),
        ({"kind": "RobertaForSequenceClassification"}, [], "expected a masked language model"),
        ({"kind": "BertForMaskedLM"}, [], "expected an MRA or RoBERTa model"),
        ({"pad_token_id": 0}, [], "pad_token_id 1"),
    ],
)
def test_bad_options_and_models(tmp_path, model, arguments, message):
    assert_error(run("mra", "--model", save(tmp_path, **model), *arguments), message)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_folder_is_an_error(tmp_path, file):
    (save(tmp_path) / file).write_text("{cut short")
    assert_error(run("--model", tmp_path), "error: ")


def test_a_folder_without_a_tokenizer_is_an_error(tmp_path):
    for path in save(tmp_path).glob("tokenizer*"):
        path.unlink()
    assert_error(run("--model", tmp_path), "tokenizer")
