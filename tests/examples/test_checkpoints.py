"""No run writes over other work, or goes on from a checkpoint that is damaged or not its own."""

import fcntl
import importlib
import os
import shutil

import peft
import pytest
import torch

from .conftest import weights

RUN = ["moe", "--tiny", "--max-steps", 3, "--save-steps", 2, "--length", 8]


@pytest.fixture
def refused(finetune, tmp_path, capsys):
    """Runs an example that must stop and leave every file as it was, and returns its message."""

    def files():
        return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in tmp_path.rglob("*") if path.is_file()}

    def run(*arguments, **options):
        before = files()
        with pytest.raises(SystemExit) as stop:
            finetune(*arguments, **options)
        assert stop.value.code and files() == before
        return f"{stop.value.code}{capsys.readouterr().err}"

    return run


def test_a_named_checkpoint_never_replaces_a_finished_run(finetune, refused, tmp_path):
    finetune(*RUN, folder="a")
    shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns("checkpoint-*"))
    shutil.copytree(tmp_path / "a", tmp_path / "c")
    for folder in "abc":
        assert "an earlier run" in refused(*RUN, "--resume-from-checkpoint", tmp_path / "a/checkpoint-2", folder=folder)
    longer = finetune(*RUN, "--max-steps", 4, "--resume-from-checkpoint", tmp_path / "a/checkpoint-3", folder="a")
    assert longer.state.global_step == 4


@pytest.mark.parametrize(
    "name", ["config.json", "README.md", "tokenizer.json", "pytorch_model.bin", "tiny/config.json"]
)
def test_the_users_own_file_is_not_replaced(refused, tmp_path, name):
    (tmp_path / "out" / name).parent.mkdir(parents=True)
    (tmp_path / "out" / name).write_text("mine")
    for resume in ([], ["--resume"]):
        assert name.split("/")[0] in refused(*RUN, "--full", *resume)


def test_a_folder_with_other_files_or_a_failed_start_will_do(finetune, saved, tmp_path):
    (tmp_path / "out").mkdir()
    saved("mine", "out/log.txt")
    with pytest.raises(SystemExit, match="expected some tokens"):
        finetune(*RUN, "--data", saved("", "out/empty.txt"))
    finetune(*RUN)
    assert (tmp_path / "out/log.txt").read_text() == "mine" and weights(tmp_path / "out")


def test_two_runs_do_not_share_a_folder(finetune, tmp_path):
    (tmp_path / "out").mkdir()
    handle = os.open(tmp_path / "out", os.O_RDONLY)
    fcntl.flock(handle, fcntl.LOCK_EX)
    with pytest.raises(SystemExit, match="another run is training"):
        finetune(*RUN)
    os.close(handle)
    assert not weights(tmp_path / "out")


def test_resuming_passes_over_a_damaged_checkpoint(finetune, refused, tmp_path, capsys):
    finetune(*RUN, folder="whole")
    for name, kept in [("trainer_state.json", 0), ("adapter_model.safetensors", 5000), ("optimizer.pt", 5000)]:
        folder = shutil.copytree(tmp_path / "whole", tmp_path / f"cut-{name}")
        os.truncate(folder / "checkpoint-3" / name, kept)
        assert f"{name} can't be read" in refused(*RUN, "--resume-from-checkpoint", folder / "checkpoint-3")
    folder = tmp_path / "cut-trainer_state.json"
    finetune(*RUN, "--resume", folder=folder)
    assert f"Going on from {folder / 'checkpoint-2'}" in capsys.readouterr().out
    torch.testing.assert_close(weights(folder / "checkpoint-3"), weights(tmp_path / "whole"), rtol=0, atol=0)
    finetune(*RUN, "--resume", "--max-steps", 5, "--save-strategy", "no", folder="whole")
    assert "at least 5" in refused(*RUN, "--resume", "--max-steps", 4, folder="whole")


def test_resuming_needs_the_same_rows_in_any_format_and_the_same_model(finetune, refused, saved, tmp_path):
    finetune("moe", "--tiny", "--full", "--max-steps", 1, folder="base")
    arguments = ["moe", "--model", tmp_path / "base", "--data", saved([{"text": "one"}]), "--length", 8, "--resume"]
    finetune(*arguments, "--max-steps", 1)
    assert "the --length that made" in refused(*arguments, "--length", 16)
    assert "the --seed that made" in refused(*arguments, "--seed", 1)
    assert "the --model that made" in refused(*arguments, "--model", tmp_path / "base/tiny")
    saved([{"text": "two"}])
    assert "the --data that made" in refused(*arguments)

    moved = shutil.move(tmp_path / "base", tmp_path / "moved")
    trainer = finetune(*arguments, "--model", moved, "--data", saved("text\none\n", "a.csv"), "--max-steps", 2)
    assert trainer.state.global_step == 2


def test_a_checkpoint_without_a_record_resumes_with_its_own_adapters(finetune, tmp_path, monkeypatch):
    experts = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    with monkeypatch.context() as patch:
        patch.setattr(importlib.import_module("lora"), "new_config", lambda *_: peft.LoraConfig(**experts))
        finetune(*RUN, folder="whole")
    shutil.copytree(tmp_path / "whole", tmp_path / "out", ignore=shutil.ignore_patterns("hub_kernels_run.json", "*-3"))
    finetune(*RUN, "--resume")
    torch.testing.assert_close(weights(tmp_path / "out/checkpoint-3"), weights(tmp_path / "whole"), rtol=0, atol=0)


def test_an_earlier_run_of_another_kind_is_explained(finetune, refused, saved, tmp_path):
    runs = {"lora": ["moe", "--lora-rank", 2], "full": ["moe", "--full"], "mra": ["mra"], "mamba3": ["mamba3"]}
    runs["xmc"] = ["xmc"]
    for folder, arguments in runs.items():
        finetune(*arguments, "--tiny", "--max-steps", 1, folder=folder)
    for folder, (owner, *_) in runs.items():
        for other in sorted({"moe", "mra", "mamba3", "xmc"} - {owner}):
            for steps in (1, 30):  # The earlier run has reached the first.
                message = refused(other, "--tiny", "--resume", "--max-steps", steps, folder=folder)
                assert f"checkpoint-1 is of finetune_{owner}.py" in message

    labelled = saved([{"text": "one", "label": 1}])
    (tmp_path / "mamba3/checkpoint-1/config.json").unlink()
    for folder, arguments, message in [
        ("lora", ["moe", "--tiny", "--resume"], "--lora-rank 2 and no --full"),
        ("lora", ["moe", "--tiny", "--resume", "--full", "--lora-rank", 2], "--lora-rank 2 and no --full"),
        ("full", ["moe", "--tiny", "--resume"], "checkpoint-1: --full"),
        ("out", ["moe", "--model", tmp_path / "lora", "--data", __file__], "holds adapters"),
        ("full/config.json", ["moe", "--tiny"], "got the file"),
        ("mra", ["mra", "--tiny", "--resume", "--classify", "--data", labelled], "leave out --classify"),
        ("mamba3", ["mamba3", "--tiny", "--resume"], "config.json can't be read"),
    ]:
        assert message in refused(*arguments, folder=folder)
