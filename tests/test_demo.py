"""`hub-kernels demo`, on tiny models and a stand-in for the Hub."""

import http.server
import json
import re
import socket
import threading
import time

import pytest
import tokenizers
import torch
import transformers
import typer
from huggingface_hub import constants
from typer.testing import CliRunner

import hub_kernels
from hub_kernels.bench import pretrained, sides, timing
from hub_kernels.cli.demo import demo
from hub_kernels.demo import generation
from hub_kernels.demo import model as demo_model
from hub_kernels.integrations.moe import forward

from .harness import HUNG_SECONDS

WORDS = ["<unk>", "[bold]", "[/red]", ":smile:", "sky", "blue", "is", "the"]
SIZES = {"vocab_size": len(WORDS), "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "eos_token_id": None, "max_position_embeddings": 128}


def run(*arguments):
    app = typer.Typer()
    app.command()(demo)
    return CliRunner().invoke(app, ["--max-new-tokens", "4", *map(str, arguments)], catch_exceptions=False)


def save(config, folder):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, WORDS[0]))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return save(transformers.MixtralConfig(**SIZES, initializer_range=0.2), tmp_path_factory.mktemp("moe"))


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(demo_model, "_RANDOM_MODEL", demo_model._RANDOM_MODEL | SIZES | {"vocab_size": 256})


def use_hub(monkeypatch, port):
    monkeypatch.setattr(pretrained, "_HUB_TIMEOUT", HUNG_SECONDS)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(
        pretrained, "hf_hub_url", lambda name, file: f"http://127.0.0.1:{port}/{name}/resolve/main/{file}"
    )


@pytest.fixture
def hub(monkeypatch):
    """A Hub whose every answer has the status `hub.status` and the error code `hub.code`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.requests += 1
            self.send_response(server.status)
            self.send_header("X-Error-Code", server.code)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = 0
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        use_hub(monkeypatch, server.server_port)
        yield server
        server.shutdown()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_json_report(moe, device):
    result = run("--model", moe, "--prompt", "the sky is", "--device", device, "--json", "moe")
    report = json.loads(result.stdout)
    assert {"layer": "MixtralExperts", "count": 1, "kernel": "moe", "reason": ""} in report["layers"]
    assert (report["model"], report["random_weights"], report["prompt_tokens"]) == (str(moe), False, 3)
    assert report["kernel"]["origin"] in ("installed", "cache", "download", "jit")
    assert report["kernel"]["fallbacks"] == []
    assert report["stock_implementation"] == forward.STOCK_DEFAULT
    for side in (report["stock"], report["ours"]):
        assert side["text"] == " ".join(WORDS[token] for token in side["tokens"])
        assert len(side["tokens"]) == 4
        assert min(side["prefill_rate"], side["decode_rate"]) > 0
    assert report["agreement"]["positions"] == 7
    assert 0 < report["agreement"]["mean_logit_difference"] < 0.05 * report["agreement"]["logit_std"]


def test_a_hybrid_shows_each_of_its_kernels(tmp_path):
    mamba = {"mamba_n_heads": 2, "mamba_d_head": 64, "mamba_d_state": 16, "mamba_chunk_size": 16}
    sizes = SIZES | mamba | {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]}
    shown = run("--model", save(transformers.GraniteMoeHybridConfig(**sizes), tmp_path)).stdout
    assert {"moe", "ssm"} <= set(re.findall(r"Kernel +(\w+)", shown))
    assert "1 x GraniteMoeHybridMambaLayer" in shown and "plain PyTorch" not in shown


def test_a_model_that_nothing_switches_runs_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(sides, "enable", lambda model: None)
    shown = run("--model", save(transformers.LlamaConfig(**SIZES), tmp_path)).stdout
    assert "switches no layer" in shown and "Logits differ by 0 on average" in shown


def test_one_busy_moment_changes_no_rate(moe, monkeypatch):
    ticks, generate, order = [0], generation.Generate._generate, []

    def counted(self, new_tokens):
        order.append(any(row.kernel for row in hub_kernels.report(self.model)))
        return generate(self, new_tokens)

    def now(_):
        ticks[0] += 100 if len(order) in (5, 6) else 1 if order[-1] else 2
        return ticks[0]

    monkeypatch.setattr(generation.Generate, "_generate", counted)
    monkeypatch.setattr(generation, "now", now)
    report = json.loads(run("--model", moe, "--prompt", "the sky", "--device", "cpu", "--json").stdout)
    assert order == [False, True] * 4
    rates = [report[side][rate] for side in ("stock", "ours") for rate in ("prefill_rate", "decode_rate")]
    assert rates == [1, 0.5, 2, 1]


def test_a_wrong_kernel_shows_in_the_agreement(moe, monkeypatch):
    monkeypatch.setattr(forward, "moe_experts", lambda hidden, *args, **kwargs: torch.zeros_like(hidden))
    match = json.loads(run("--model", moe, "--json").stdout)["agreement"]
    assert match["mean_logit_difference"] > 0.2 * match["logit_std"]


def test_text_is_printed_as_text(moe):
    result = run("--model", moe, "--prompt", "[bold] [/red] :smile: \x1b[2J", "--max-new-tokens", 1)
    assert result.exit_code == 0
    assert r"[bold] [/red] :smile: \x1b[2J" in result.stdout
    assert all(word in result.stdout for word in ("Origin", "tokens/s", "too few tokens", "Agreement"))


@pytest.mark.parametrize("share", [0.01, 0.5])
def test_a_busy_machine_is_pointed_out(moe, monkeypatch, share):
    assert 0 <= timing._seconds_without_a_core() < time.monotonic()
    monkeypatch.setattr(timing, "_seconds_without_a_core", lambda: share * time.perf_counter())
    assert ("Other processes held the cores" in run("--model", moe).stdout) == (share == 0.5)


def assert_random_weights(result, reason):
    assert result.exit_code == 0
    assert reason in result.stderr
    assert "Using a random-weight model" in result.stderr
    assert json.loads(result.stdout)["random_weights"]


def test_offline_mode_uses_random_weights():
    assert_random_weights(run("--json"), "HF_HUB_OFFLINE")


def test_no_network_uses_random_weights(monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        use_hub(monkeypatch, deaf.getsockname()[1])
        assert_random_weights(run("--json"), "can't be reached")


def test_a_failing_hub_is_asked_once(hub):
    hub.status, hub.code = 503, ""
    assert_random_weights(run("--json"), "status 503")
    assert hub.requests == 1


def test_a_cached_model_needs_no_request(hub, tmp_path):
    repo = tmp_path / "hub" / "models--org--tiny"
    save(transformers.MixtralConfig(**SIZES), repo / "snapshots" / ("a" * 40))
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text("a" * 40)
    assert json.loads(run("--model", "org/tiny", "--json").stdout)["model"] == "org/tiny"
    assert hub.requests == 0


def assert_error(result, message):
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr
    assert "random-weight" not in result.stderr


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [(401, "RepoNotFound", "check the spelling"), (404, "", "check the spelling"), (403, "GatedRepo", "is gated")],
)
def test_a_wrong_or_gated_id_is_an_error(hub, status, code, message):
    hub.status, hub.code = status, code
    assert_error(run("--model", "org/name"), message)


@pytest.mark.parametrize(
    ("config", "kernel", "message"),
    [
        (transformers.LlamaConfig(**SIZES), ["moe"], "expected a mixture-of-experts model"),
        (transformers.ViTConfig(), [], "expected a model that generates text"),
    ],
)
def test_a_model_of_another_kind_is_refused_before_its_weights_are_read(tmp_path, config, kernel, message):
    config.save_pretrained(tmp_path)
    assert_error(run(*kernel, "--model", tmp_path), message)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_a_damaged_folder_is_an_error(tmp_path, file):
    save(transformers.MixtralConfig(**SIZES), tmp_path)
    (tmp_path / file).write_text("{cut short")
    assert_error(run("--model", tmp_path), "error: ")
    (tmp_path / file).unlink()
    assert_error(run("--model", tmp_path), file)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "./no/such/[folder]"], "a folder or a Hub id such as org/name, got './no/such/[folder]'"),
        (["--model", ""], "a folder or a Hub id"),
        (["--prompt", " "], "non-empty"),
        (["--device", "cuda:99"], "expected --device among"),
        (["--device", "cpu", "--dtype", "float16"], "bfloat16 or float32"),
        (["--max-new-tokens", 128], "at most 128 tokens"),
    ],
)
def test_bad_options(moe, arguments, message):
    assert_error(run("--model", moe, *arguments), message)
