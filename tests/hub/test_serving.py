"""After `enable()`, the kernels that transformers asks `kernels` for."""

import pytest
import torch
from huggingface_hub import constants

import hub_kernels
from hub_kernels import FallbackWarning, KernelError, explain

from .fixtures import cli, replace_in, write
from .test_hub import their_build
from .test_loader import origins

transformers = pytest.importorskip("transformers")
theirs = pytest.importorskip("transformers.integrations.hub_kernels")
pytestmark = pytest.mark.skipif(
    not hasattr(theirs, "get_kernel_hub"), reason="needs the `kernels` of this transformers"
)

REPO = "acme/theirs"
LAYERS = """
import torch

class layers:
    class Norm(torch.nn.Module):
        def forward(self, hidden_states):
            return torch.full_like(hidden_states, value())
"""


@pytest.fixture(autouse=True)
def enabled(hub, monkeypatch):
    import kernels

    monkeypatch.setenv("KERNELS_CACHE", constants.HF_HUB_CACHE)
    hub.trusted.add("acme")
    hub_kernels.enable()
    with kernels.use_kernel_mapping({}):
        yield
    hub_kernels.disable()


@pytest.fixture
def repo(hub):
    repo = hub.create(REPO)
    repo.commit("v1", their_build("torch-cpu"))
    return repo


@pytest.fixture
def with_layers(tiny, monkeypatch):
    # `KernelConfig` takes only accelerators.
    monkeypatch.setattr("transformers.utils.kernel_config.KERNELS_SUPPORTED_DEVICE_TYPES", ["cpu"])
    write(tiny / "torch-ext/tiny/__init__.py", (tiny / "torch-ext/tiny/__init__.py").read_text() + LAYERS)
    return tiny


def last_hidden_state(mapping):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    transformers.LlamaModel(transformers.LlamaConfig(vocab_size=4, **sizes)).save_pretrained("model")
    config = transformers.KernelConfig({"RMSNorm": mapping})
    model = transformers.LlamaModel.from_pretrained("model", use_kernels=True, kernel_config=config)
    return model.norm(torch.zeros(1, 8)).unique().tolist()


def test_a_kernel_config_gets_a_stand_in_that_is_built_here(hub, with_layers, monkeypatch):
    monkeypatch.setenv("HUB_KERNELS_STAND_INS", f"stranger/norm={with_layers}")
    assert last_hidden_state("stranger/norm:Norm") == [7] and origins() == ["jit"] and not hub.requests
    assert "which stands for stranger/norm" in explain("stranger/norm")


def test_a_local_kernel_may_be_a_source_folder(with_layers):
    assert theirs.LocalLayerRepository(with_layers, layer_name="Norm").load()().forward(torch.zeros(1)).item() == 7


def test_a_lazy_load_gets_a_kernel_from_the_projects_sources(hub, dist, tmp_path, monkeypatch):
    settings = '[tool.hub-kernels]\nsources = ["dist"]\nstand-ins = { "kernels-community/megablocks" = "tiny" }'
    write(tmp_path / "pyproject.toml", settings)
    for name in ("HUB_KERNELS_SOURCES", "HUB_KERNELS_STAND_INS"):
        monkeypatch.delenv(name, raising=False)
    assert theirs.lazy_load_kernel("megablocks", {}).value() == 7 and origins() == ["download"] and not hub.requests


def test_a_cached_kernel_needs_no_request(hub, repo):
    cli("install", REPO)
    hub.requests.clear()
    assert theirs.get_kernel(REPO, version=1).value() == "theirs" and origins() == ["cache"] and not hub.requests


def test_a_locked_kernel_stays_when_its_branch_moves(repo, monkeypatch):
    monkeypatch.delenv("HUB_KERNELS_LOCK")
    cli("lock", REPO)
    repo.commit("v1", their_build("torch-cpu", "def value():\n    return 'later'\n"))
    assert theirs.get_kernel(REPO, version=1).value() == "theirs"
    hub_kernels.disable()
    assert theirs.get_kernel(REPO, version=1).value() == "later"


def test_any_other_kernel_is_left_to_their_loader(repo):
    assert theirs.get_kernel(REPO, version=1).value() == "theirs" and not origins()


def test_their_own_override_still_comes_first(hub, tmp_path, monkeypatch):
    for path, data in their_build("torch-cpu").items():
        write(tmp_path / "local" / path, data.decode())
    monkeypatch.setenv("LOCAL_KERNELS", f"{REPO}={tmp_path / 'local'}")
    monkeypatch.setenv("HUB_KERNELS_SOURCES", f"hf://{REPO}")
    assert theirs.get_kernel(REPO, version=1).value() == "theirs" and not hub.requests


def test_where_no_variant_fits_the_repos_source_is_built(hub, tiny):
    replace_in(tiny / "torch-ext/tiny/__init__.py", "set_fallback_handler", "unused")
    cli("build", tiny, "--out", "dist")
    next(tiny.parents[1].glob("dist/*.whl")).unlink()
    cli("publish", "dist", "--repo", REPO)
    repo = hub.repos["kernel", REPO]
    repo.commit("v1", repo.files("v1") | their_build("torch-cuda"))
    assert theirs.get_kernel(REPO, version=1).value() == 7 and origins() == ["jit"]


def test_trust_is_as_strict_as_before(hub, repo):
    hub.trusted.clear()
    cli("install", REPO, "--trust-remote-code")
    with pytest.raises(ValueError, match="not from a trusted publisher"):
        theirs.get_kernel(REPO, version=1)
    with pytest.raises(ValueError, match="not from a trusted publisher"):
        theirs.get_kernel_hub(REPO, version=1, trust_remote_code=["acme/other"])
    assert theirs.get_kernel(REPO, version=1, allow_all_kernels=True).value() == "theirs" and origins() == ["cache"]


def test_a_kernel_that_cannot_be_had_is_reported_and_the_hub_is_not_asked(hub, tiny, monkeypatch):
    replace_in(tiny / "torch-ext/tiny/__init__.py", "set_fallback_handler", "unused")
    monkeypatch.setenv(
        "HUB_KERNELS_STAND_INS", f"kernels-community/megablocks={tiny},kernels-community/deep-gemm={tiny}"
    )
    monkeypatch.setenv("HUB_KERNELS_JIT", "0")
    with pytest.warns(FallbackWarning, match="(?s)goes without a kernel.*forbids compiling"):
        assert theirs.lazy_load_kernel("megablocks", {}) is None
    with pytest.warns(FallbackWarning, match="holds version 1.0.0, and 2 was asked for"):
        assert theirs.lazy_load_kernel("deep-gemm", {}) is None
    monkeypatch.setenv("HUB_KERNELS_STRICT", "1")
    with pytest.raises(KernelError, match="forbids compiling"):
        theirs.lazy_load_kernel("megablocks", {})
    assert not hub.requests
