"""`enable` and `disable` where transformers is absent, or too old."""

import sys
import tomllib
from pathlib import Path

import pytest
import torch

import hub_kernels
from hub_kernels import integrations, models
from hub_kernels.integrations.plans import plan_of


@pytest.fixture
def absent(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("hub_kernels.integrations.")]:
        if name.split(".")[2] in ("moe", "mra", "ssm"):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "transformers", None)


def test_layer_norms_switch_both_ways_without_transformers(absent):
    model = torch.nn.LayerNorm(8)
    for scope in (model, None):
        hub_kernels.enable(model, kernels=["rowwise"])
        assert plan_of(model).kernel == "rowwise"
        hub_kernels.disable(scope)
        assert plan_of(model) is None


def test_enable_says_what_to_install_and_changes_nothing(absent):
    model = torch.nn.LayerNorm(8)
    with pytest.raises(ModuleNotFoundError, match=r"got none.*pip install"):
        hub_kernels.enable(model, kernels=["rowwise", "moe"])
    assert plan_of(model) is None


def test_only_mamba3_among_the_models_needs_transformers(absent, monkeypatch):
    monkeypatch.delitem(vars(models), "Mamba3Model", raising=False)
    with pytest.raises(ModuleNotFoundError, match=r"got none.*pip install"):
        _ = models.Mamba3Model
    assert issubclass(models.LtiSSM, torch.nn.Module)


def test_an_old_transformers_is_named(monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.1")
    with pytest.raises(ImportError, match=r"5\.17 or later, got 4\.57\.1.*pip install --upgrade"):
        hub_kernels.enable()


def test_the_oldest_version_is_the_packages():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["transformers"] == [
        f"transformers>={integrations.compat.OLDEST_TRANSFORMERS}"
    ]
