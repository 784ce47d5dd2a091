"""The release's wheels, source archives, indexes, caches and lock files still serve. See README.md."""

import shutil
import sys
import zipfile

import pytest

from hub_kernels import get_kernel, loaded

from ..hub.conftest import cache, files, hub  # noqa: F401 (fixtures)
from ..hub.fixtures import cli, cli_json, python_wheel
from ..hub.servers import Repo
from .release import STORED


@pytest.fixture(autouse=True, params=["locked", "unlocked"])
def _lock(request, monkeypatch):
    monkeypatch.setenv("HUB_KERNELS_LOCK", str(STORED / "hub-kernels.lock") if request.param == "locked" else "")


@pytest.fixture(autouse=True)
def _not_imported_yet():
    """This kernel defines no op, so each test can import it anew."""
    for name in [name for name in sys.modules if name.startswith(("_hub_kernels_plain_", "_plain_"))]:
        del sys.modules[name]


def results(*names):
    return [(get_kernel(name).value(), loaded()[-1].origin) for name in names]


def test_an_installed_wheel(tmp_path, monkeypatch):
    shutil.unpack_archive(*STORED.glob("dist/*.whl"), tmp_path / "site", "zip")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert results("plain") == [("plain", "installed")]


@pytest.mark.parametrize("served", [False, True], ids=["folder", "index"])
def test_a_wheel_and_a_source_archive(files, monkeypatch, served):  # noqa: F811
    shutil.copytree(STORED / "dist", files.folder)
    monkeypatch.setenv("HUB_KERNELS_SOURCES", f"{files.url}/simple/" if served else str(files.folder))
    assert results("plain", "native") == [("plain", "download"), (7, "jit")]
    assert get_kernel("native", device="meta").value() == "reference"


def test_a_repo_is_read_and_takes_a_later_version(hub, tmp_path):  # noqa: F811
    with zipfile.ZipFile(STORED / "repo.zip") as archive:
        stored = {name: archive.read(name) for name in archive.namelist()}
    repo = hub.repos["kernel", "org/plain"] = Repo()
    repo.commit("main", {})
    repo.commit("v1", stored)
    hub.trusted.add("org")
    python_wheel(tmp_path / "later", "torch-cpu", name="plain", version="1.1.0")
    assert results("org/plain") == [("plain", "download")]
    cli("publish", tmp_path / "later", "--repo", "org/plain")
    for version in ("1.0.0", "1.1.0"):
        assert cli_json("install", "org/plain", "--version", version, "--upgrade")[0]["version"] == version


def test_a_cache(cache):  # noqa: F811
    shutil.unpack_archive(STORED / "cache.zip", cache)
    assert [row["entries"] for row in cli_json("cache", "--prune")["contents"]] == [1, 1]
    assert results("plain", "native") == [("plain", "cache"), (7, "jit")]


def test_a_cache_whose_bytecode_is_damaged(cache):  # noqa: F811
    shutil.unpack_archive(STORED / "cache.zip", cache)
    for file in (bytecode := list(cache.rglob("*.pyc"))):
        data = file.read_bytes()
        file.write_bytes(data[:4] + b"\1\0\0\0" + data[8:].replace(b"plain", b"plaim"))  # Python would not check it.
    assert bytecode and results("plain") == [("plain", "cache")]
