"""The examples run in this process. They take a GPU if there is one, so the CPU cases say `--use-cpu`."""

import gc
import importlib
import os
from pathlib import Path

import pytest

import hub_kernels

from ..harness import one_thread  # noqa: F401 (a fixture that every test uses)

EXAMPLES = Path(__file__).parents[2] / "examples"
ON_CPU = ["--use-cpu", "--bf16", "false"]


@pytest.fixture(autouse=True)
def _as_a_script(monkeypatch):
    """The examples import their neighbours, and neither they nor the Trainer tidy up."""
    from accelerate.state import AcceleratorState

    monkeypatch.syspath_prepend(EXAMPLES)
    environment = dict(os.environ)
    os.environ["HUB_KERNELS_STRICT"] = "1"
    gc.freeze()  # The Trainer collects garbage at each run, and `enable` looks at every object.
    yield
    hub_kernels.disable()
    gc.unfreeze()
    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture
def readers():
    return importlib.import_module("readers")


@pytest.fixture
def finetune(tmp_path):
    """Runs an example with its output in a folder of `tmp_path`, and returns its trainer."""

    def run(name, *arguments, folder="out", device="cpu"):
        usual = ["--output-dir", tmp_path / folder, "--disable-tqdm", "true", *(ON_CPU if device == "cpu" else [])]
        return importlib.import_module(f"finetune_{name}").main([str(one) for one in (*usual, *arguments)])

    return run
