"""The examples run in this process. They take a GPU if there is one, so the CPU cases say `--use-cpu`."""

import gc
import importlib
import json
import os
from pathlib import Path

import pytest
from safetensors.torch import load_file

import hub_kernels

from ..harness import one_thread  # noqa: F401 (a fixture that every test uses)

EXAMPLES = Path(__file__).parents[2] / "examples"
ON_CPU = ["--use-cpu", "--bf16", "false"]


def weights(folder):
    return {
        f"{path.name}/{name}": one for path in folder.glob("*.safetensors") for name, one in load_file(path).items()
    }


def chat(*contents):
    """A row whose turns are the user's and the assistant's in turn."""
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]}


@pytest.fixture(autouse=True)
def _as_a_script(monkeypatch, tmp_path_factory):
    """The examples import their neighbours, and neither they nor the Trainer tidy up."""
    from accelerate.state import AcceleratorState

    datasets = pytest.importorskip("datasets")
    monkeypatch.syspath_prepend(EXAMPLES)
    cache = tmp_path_factory.getbasetemp() / "datasets"
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", cache)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    environment = dict(os.environ)
    os.environ["HF_DATASETS_CACHE"] = str(cache)
    os.environ["HUB_KERNELS_STRICT"] = "1"
    gc.freeze()  # The Trainer collects garbage at each run, and `enable` looks at every object.
    yield
    hub_kernels.disable()
    gc.unfreeze()
    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture
def saved(tmp_path):
    """Writes a file of a text, of bytes, or of a list of rows as JSON Lines."""

    def save(content, name="data.jsonl"):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.fixture
def with_tokenizer(tmp_path):
    """Saves a model in a folder of `tmp_path`, with the tiny models' tokenizer, which it returns."""

    def save(model, folder):
        tokenizer = importlib.import_module("training").tiny_tokenizer()
        for part in (model, tokenizer):
            part.save_pretrained(tmp_path / folder)
        return tokenizer

    return save


@pytest.fixture
def finetune(tmp_path):
    """Runs an example with its output in a folder of `tmp_path`, and returns its trainer."""

    def run(name, *arguments, folder="out", device="cpu"):
        usual = ["--output-dir", tmp_path / folder, "--disable-tqdm", "true", *(ON_CPU if device == "cpu" else [])]
        return importlib.import_module(f"finetune_{name}").main([str(one) for one in (*usual, *arguments)])

    return run
