"""The commands of docs/trl.md, on a tiny model. TRL's scripts run in this process; test_run.py tests `run`."""

import json
import runpy
import shlex
import sys

import pytest
import torch
from safetensors.torch import load_file

import hub_kernels
from hub_kernels.integrations.generation.recording import Recording
from hub_kernels.ops import _dispatch

from ..pages import DOCS, snippets

pytest.importorskip("trl")

PAGE = DOCS / "trl.md"
EXAMPLES = dict(
    zip(("sft", "dpo", "grpo"), zip(snippets(PAGE, "sh"), snippets(PAGE, "json"), strict=True), strict=True)
)


@pytest.mark.parametrize("method", EXAMPLES)
def test_the_command_trains_every_adapter_on_our_kernel(finetune, method, tmp_path, monkeypatch):
    command, row = EXAMPLES[method]
    words = shlex.split(command.replace("\\\n", ""))
    assert words[:5] == ["hub-kernels", "run", "--", "trl", method]
    model, data = (tmp_path / words[words.index(option) + 1] for option in ("--model_name_or_path", "--dataset_name"))
    finetune("moe", "--tiny", "--full", "--max-steps", 1, folder=model)
    data.mkdir()
    (data / "train.jsonl").write_text(row * 2)
    (tmp_path / "rewards.py").write_text(*snippets(PAGE))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CI", "true")  # TRL then sends no telemetry.
    monkeypatch.setattr(_dispatch, "_kernels", {})
    monkeypatch.setattr(sys, "argv", [method, *words[5:], "--use_cpu", "--max_steps", "1"])
    replays, launch = [], Recording.launch
    monkeypatch.setattr(Recording, "launch", lambda recording: replays.append(launch(recording)))
    if method == "grpo":  # The CPU replays no step under autocast.
        sys.argv += ["--bf16", "false", "--max_completion_length", "20"]
    hub_kernels.enable()
    runpy.run_module(f"trl.scripts.{method}", run_name="__main__")

    assert bool(replays) == (method == "grpo")
    assert _dispatch._kernels["moe", torch.device("cpu")]._runtime.DEVICE_TYPE == "cpu"
    factors = {name: one for name, one in load_file(f"{method}/adapter_model.safetensors").items() if "lora_B" in name}
    assert len(factors) == 8 and all(one.any() and one.isfinite().all() for one in factors.values())
    assert json.loads((tmp_path / method / "checkpoint-1/trainer_state.json").read_text())["global_step"] == 1
