"""Two ranks on the CPU train as one process does. Starting them is slow, so one pair runs every example."""

import atexit
import gc
import importlib
import json
import os
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from ..ranks import gloo_threads, lasting_gloo_threads, run_ranks
from .conftest import EXAMPLES, ON_CPU, chat

STEPS = ["--tiny", "--max-steps", "4", "--save-steps", "2", "--logging-steps", "1"]


def runs(folder):
    rows, chats = str(folder / "rows.jsonl"), str(folder / "chats.jsonl")
    return {
        "lora": ["moe", "--data", chats, "--eval-data", chats, "--no-packing"],
        "full": ["moe", "--full"],
        "mra": ["mra"],
        "mamba3": ["mamba3"],
        "sparse": ["xmc"],
        "texts": ["xmc", "--data", rows, "--eval-data", rows, "--per-device-eval-batch-size", "2"],
    }


def losses(folder):
    """With the held-out scores."""
    history = json.loads((folder / "checkpoint-4/trainer_state.json").read_text())["log_history"]
    scores = {
        (entry["step"], name): entry[name] for entry in history for name in entry if "loss" in name or "@" in name
    }
    return {(step, name): value for (step, name), value in scores.items() if name == "loss" or step == 0}


def steady(patch):
    """Each rank would draw its own dropout and masks."""
    from transformers import DataCollatorForLanguageModeling

    def mask(collator, ids, **options):
        hidden = (torch.arange(ids.shape[1]) % 5 == 1).expand_as(ids)
        return ids.masked_fill(hidden, collator.tokenizer.mask_token_id), ids.masked_fill(~hidden, -100)

    patch.setattr(DataCollatorForLanguageModeling, "torch_mask_tokens", mask)
    patch.setattr(torch.nn.Dropout, "forward", lambda dropout, x: x)


@pytest.mark.slow
def test_two_ranks_follow_one_process_and_resume(finetune, tmp_path, monkeypatch):
    rows = [{"text": f"row {row}", "labels": [row % 3, 40][: row % 7]} for row in range(25)]
    chats = [chat("a" * (row % 5), "b" * (row % 3)) for row in range(17)]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run_ranks(2, __name__, tmp_path)
    assert [json.loads((tmp_path / f"threads{rank}.json").read_text()) for rank in range(2)] == [[], []]

    steady(monkeypatch)
    for name, arguments in runs(tmp_path).items():
        finetune(*arguments, *STEPS, "--per-device-train-batch-size", 4, folder=f"{name}-alone")
        assert losses(tmp_path / name) == pytest.approx(losses(tmp_path / f"{name}-alone"), rel=1e-3), name
        assert losses(tmp_path / f"{name}-resumed") == pytest.approx(losses(tmp_path / name), rel=1e-6), name
    heads = [load_file(tmp_path / name / "head.safetensors") for name in ("sparse", "sparse-alone")]
    torch.testing.assert_close(*heads, rtol=1e-2, atol=1e-4)


def run_rank(folder):
    with pytest.MonkeyPatch.context() as patch:
        steady(patch)
        patch.syspath_prepend(EXAMPLES)
        for name, (script, *arguments) in runs(folder).items():
            main = importlib.import_module(f"finetune_{script}").main
            gc.freeze()
            arguments += [*ON_CPU, *STEPS, "--per-device-train-batch-size", "2", "--output-dir"]
            main([*arguments, f"{folder}/{name}"])
            assert gloo_threads(), "DDP was the last to hold the process group, and freeing it so can deadlock"
            assert (folder / name / "training_args.bin").exists(), "a rank went on before the model was saved"
            last = main(
                [*arguments, f"{folder}/{name}-resumed", "--resume-from-checkpoint", f"{folder}/{name}/checkpoint-2"]
            )
    gc.unfreeze()
    assert last.args.world_size == 2 and len(last.head.labels) < last.head.num_labels


if __name__ == "__main__":
    output = Path(sys.argv[1])
    report = output / f"threads{os.environ['RANK']}.json"
    atexit.register(lambda: report.write_text(json.dumps(lasting_gloo_threads())))  # The first hook runs last.
    run_rank(output)
