"""The docs' snippets about loading and building, as they are written, with tiny kernels and servers on loopback."""

import subprocess
import sys
import tomllib

import pytest
import torch

from hub_kernels import KernelError, get_kernel, loaded
from hub_kernels.build import toolchain, workspace
from hub_kernels.build.manifest import read_manifest
from hub_kernels.formats.lockfile import read_lock
from hub_kernels.loader.request import make_request
from hub_kernels.loader.search import Search

from ..pages import DOCS, ROOT, run_commands, snippets
from .fixtures import H100, cli, python_wheel, write, write_kernel
from .test_build import needs_nvcc

USING, OFFLINE = DOCS / "using.md", DOCS / "offline.md"
CPU_VARIANT = "torch-stable-abi210-cpu-x86_64-linux"


@pytest.fixture(autouse=True)
def moe(tmp_path, monkeypatch):
    """A tiny kernel ships under that name."""
    folder = write_kernel(tmp_path / "shipped", "moe", value=1)
    write(folder / "empty.cu", "__global__ void empty() {}\n")
    with (folder / "build.toml").open("a") as manifest:
        manifest.write('[kernel.cuda]\nbackend = "cuda"\ndepends = ["torch"]\nsrc = ["empty.cu"]\n')
    members = {"moe": {"path": str(folder), "version": "1.0.0"}}
    monkeypatch.setattr(workspace, "_workspace", lambda: {"members": members, "release-archs": ["9.0a"]})
    return folder


@pytest.fixture
def release(hub, tmp_path):
    """Publishes a version of org/NAME."""

    def publish(name, version):
        python_wheel(tmp_path / name / version, CPU_VARIANT, name=name, version=version)
        cli("publish", tmp_path / name / version, "--repo", f"org/{name}")

    return publish


def commands(page, about):
    (script,) = [script for script in snippets(page, "sh") if about in script]
    return script


def origins():
    return {kernel.name: kernel.origin for kernel in loaded()}


def test_the_three_kinds_of_name(release, tmp_path):
    for version in ("1.0.0", "2.0.0"):
        release("activation", version)
    write_kernel(tmp_path, "fast-scale", value=2)
    names = {}
    for code in snippets(USING):
        exec(compile(code, USING.name, "exec"), names)
    assert [names[name].value() for name in ("moe", "act", "mine")] == [1, "1.0.0", 2]
    assert sorted(origins().values()) == ["download", "jit", "jit"]


def test_each_source_of_the_project_serves(release, files, tmp_path, monkeypatch):
    settings = snippets(USING, "toml")[0]
    assert "https://example.org/kernels" in settings
    write(tmp_path / "pyproject.toml", settings.replace("https://example.org/kernels", files.url))
    monkeypatch.delenv("HUB_KERNELS_SOURCES")
    python_wheel(tmp_path / "wheels", CPU_VARIANT, name="near", version="1.1.0")
    release("moe", "1.2.0")
    python_wheel(files.folder, CPU_VARIANT, name="far", version="1.3.0")
    cli("index", files.folder)
    monkeypatch.chdir(files.folder)  # below the project's root
    assert [get_kernel(name).value() for name in ("near", "moe", "far")] == ["1.1.0", "1.2.0", "1.3.0"]


def test_the_stand_ins_of_the_project_serve(hub, tmp_path, monkeypatch):
    write(tmp_path / "project/pyproject.toml", snippets(USING, "toml")[1])
    python_wheel(tmp_path / "kernels-community/relu", CPU_VARIANT, name="relu", version="1.1.0")
    python_wheel(tmp_path / "wheels", CPU_VARIANT, name="activation", version="1.2.0")
    python_wheel(tmp_path / "activation", CPU_VARIANT, name="activation", version="1.3.0")
    monkeypatch.setenv("HUB_KERNELS_SOURCES", str(tmp_path / "wheels"))
    monkeypatch.chdir(tmp_path / "project")
    asked = [("kernels-community/relu", None), ("org/activation", None), ("org/activation", "main")]
    assert [get_kernel(name, revision=revision).value() for name, revision in asked] == ["1.1.0", "1.2.0", "1.3.0"]
    with pytest.raises(KernelError, match='Add one for "org/activation@other"'):
        get_kernel("org/activation", revision="other")
    with pytest.raises(KernelError, match="Lock activation instead"):
        cli("lock", "org/activation")
    assert not hub.requests


def test_locking(release, monkeypatch, restart):
    monkeypatch.delenv("HUB_KERNELS_LOCK")
    add, move = commands(USING, "hub-kernels lock").splitlines()
    release("activation", "1.0.0")
    run_commands(add, monkeypatch)
    for version in ("1.1.0", "2.0.0"):
        release("activation", version)
    assert (get_kernel("moe").value(), get_kernel("org/activation").value()) == (1, "1.0.0")
    run_commands(move, monkeypatch)
    restart()
    assert get_kernel("org/activation").value() == "1.1.0"


def test_the_example_files_are_read(tmp_path):
    cli("new", "fast-scale")
    with open("fast-scale/build.toml", "a") as manifest:
        manifest.writelines(snippets(DOCS / "authoring.md", "toml"))
    assert [table.name for table in read_manifest(tmp_path / "fast-scale").tables if table.tier] == ["tier_sm90a"]
    (lock,) = snippets(DOCS / "formats.md", "json")
    assert read_lock(write(tmp_path / "example.lock", lock))["org/moe"].version == (1, 0, 0)
    (root,) = snippets(DOCS / "formats.md", "toml")
    shown, real = (tomllib.loads(text)["workspace"] for text in (root, (ROOT / "build.toml").read_text()))
    assert shown.keys() == real.keys() and shown["members"]["moe"].keys() == real["members"]["moe"].keys()


def test_the_cache(monkeypatch):
    cli("install", "moe")
    sizes, pruned, recent = run_commands(commands(USING, "hub-kernels cache"), monkeypatch)
    assert "(object files)" in sizes and "(object files)" not in pruned
    assert all("moe" in report for report in (sizes, pruned, recent))


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """Runs the commands of the offline page that hold this text, with its folders inside the test's."""

    def pip(*arguments):
        options = ["--isolated", "--no-index", "--no-deps", "--no-cache-dir", "--target", tmp_path / "site"]
        subprocess.run([sys.executable, "-m", "pip", *arguments, *options], check=True, capture_output=True)
        monkeypatch.syspath_prepend(tmp_path / "site")

    def run(about):
        script = commands(OFFLINE, about).replace("/opt/", f"{tmp_path}/").replace("/mnt/", f"{tmp_path}/")
        return run_commands(script, monkeypatch, pip=pip)

    return run


def on_a_bare_h100(monkeypatch):
    monkeypatch.setenv("HUB_KERNELS_JIT", "0")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return Search(make_request("moe", H100._replace(torch=(2, 11)))).install().origin


def test_a_filled_cache_serves(offline, tmp_path, monkeypatch):
    offline("HUB_KERNELS_CACHE")
    monkeypatch.setenv("HUB_KERNELS_JIT", "0")
    assert get_kernel("moe").value() == 1 and loaded()[0].path.is_relative_to(tmp_path / "kernels")


@needs_nvcc
@pytest.mark.parametrize(
    ("about", "origin"), [("--target", "cache"), ("pip install", "installed"), ("HUB_KERNELS_SOURCES", "download")]
)
def test_each_way_serves_a_gpu_host(offline, monkeypatch, about, origin):
    if toolchain.find_cuda(None).version != H100.cuda or torch.version.cuda not in (None, "13.0"):
        pytest.skip("the page is written for CUDA 13.0")
    offline(about)
    assert on_a_bare_h100(monkeypatch) == origin
