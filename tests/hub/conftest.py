"""Each test here starts as a new user would: an empty cache, no settings, nothing loaded."""

import pytest
from huggingface_hub import constants
from hypothesis import HealthCheck, settings

from hub_kernels import loader
from hub_kernels.build import workspace
from hub_kernels.sources import transfer

from ..harness import HUNG_SECONDS
from .fixtures import cli, write_kernel
from .servers import FileServer, Hub

_CLEARED = ["HUB_KERNELS_JIT", "HUB_KERNELS_DISABLE", "HUB_KERNELS_STRICT", "HF_HUB_OFFLINE", "TORCH_CUDA_ARCH_LIST"]
_CLEARED += ["TRANSFORMERS_OFFLINE", "HUB_KERNELS_STAND_INS", "LOCAL_KERNELS"]
seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    for name in _CLEARED:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HUB_KERNELS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HUB_KERNELS_SOURCES", "")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)  # GPUs are described, not used.
    monkeypatch.setattr(loader, "_outcomes", {})
    monkeypatch.setattr(transfer, "_PAUSES_SECONDS", (0, 0, 0, 0))
    monkeypatch.setattr(transfer, "PATIENCE_SECONDS", HUNG_SECONDS)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cache"


@pytest.fixture
def restart():
    """Call it to forget what was resolved, as a new process would."""
    return loader._outcomes.clear


@pytest.fixture
def tiny(tmp_path):
    return write_kernel(tmp_path / "src")


@pytest.fixture
def shipped(tiny, monkeypatch):
    """Makes `tiny` the one kernel that ships with the package. Returns its entry in the workspace."""
    entry = {"path": str(tiny), "version": "1.0.0"}
    monkeypatch.setattr(workspace, "_workspace", lambda: {"members": {"tiny": entry}, "release-archs": ["9.0a"]})
    return entry


@pytest.fixture
def dist(tiny, tmp_path):
    """A folder with tiny's CPU wheel and its source archive."""
    cli("build", tiny, "--out", tmp_path / "dist")
    return tmp_path / "dist"


@pytest.fixture
def files(tmp_path):
    server = FileServer(tmp_path / "dist")
    yield server
    server.stop()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = Hub()
    variables = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hf"), "HF_TOKEN": Hub.TOKEN}
    patience = dict.fromkeys(("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"), HUNG_SECONDS)
    variables |= {name: str(seconds) for name, seconds in patience.items()}
    for name, value in (variables | {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}).items():
        monkeypatch.setenv(name, value)
    # The client reads its variables at import.
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    patched = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
    patched |= {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True}
    patched |= {"HF_TOKEN_PATH": str(tmp_path / "hf/token"), "HF_HUB_CACHE": str(tmp_path / "hf/hub")}
    for name, value in (patched | patience).items():
        monkeypatch.setattr(constants, name, value)
    yield server
    server.stop()
