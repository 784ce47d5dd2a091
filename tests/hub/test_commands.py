"""What `install`, `build` and `index` promise about the next process and about pip, and the project's settings."""

import errno
import os
import shlex
import subprocess
import sys
import tomllib
from email import message_from_bytes

import pytest
from typer.testing import CliRunner

from hub_kernels import KernelError, explain, get_kernel, settings
from hub_kernels.cli import app
from hub_kernels.formats.archives import read_core_metadata, unpack

from ..pages import ROOT
from .fixtures import cli, cli_json, plain_wheel, python_wheel, write


def pip_would_install(*arguments):
    options = ["--isolated", "--dry-run", "--ignore-installed", "--no-index", "--disable-pip-version-check"]
    command = [sys.executable, "-m", "pip", "install", *options, "--find-links", "dist", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PIP_CONFIG_FILE": os.devnull})
    assert done.returncode == 0, done.stderr
    return done.stdout.rpartition("Would install")[2].split()


def test_an_upgrade_that_an_installed_wheel_hides_fails(tmp_path, monkeypatch, restart):
    monkeypatch.syspath_prepend(unpack(python_wheel(tmp_path / "old", "torch-cpu"), tmp_path / "site"))
    python_wheel(tmp_path / "dist", "torch-cpu", version="1.1.0")
    with pytest.raises(KernelError, match=r"would still load 1\.0\.0.*`pip uninstall hub_kernels_tiny_cpu`"):
        cli("install", "tiny", "--source", "dist", "--upgrade")
    sys.path.remove(str(tmp_path / "site"))
    assert get_kernel("tiny").value() == "1.1.0"


def test_an_upgrade_under_a_lock_names_the_lock(tmp_path, monkeypatch):
    monkeypatch.delenv("HUB_KERNELS_LOCK")
    python_wheel(tmp_path / "dist", "torch-cpu")
    cli("lock", "tiny", "--source", "dist")
    python_wheel(tmp_path / "dist", "torch-cpu", version="1.1.0")
    result = CliRunner().invoke(app, ["install", "tiny", "--source", "dist", "--upgrade"], catch_exceptions=False)
    assert "hub-kernels.lock keeps tiny at 1.0.0" in result.stderr and "1.0.0" in result.stdout


def test_an_unreadable_cache_is_reported_and_never_pruned(tmp_path, cache, monkeypatch):
    python_wheel(tmp_path / "dist", "torch-cpu")
    cli("install", "tiny", "--source", "dist")
    (entry,) = cache.glob("v1/kernels/tiny/*")

    def closed(function):  # Permissions do not stop root.
        def refuse(path, *args, **kwargs):
            if str(path).startswith(f"{entry}/"):
                raise PermissionError(errno.EACCES, "Permission denied", str(path))
            return function(path, *args, **kwargs)

        return refuse

    with monkeypatch.context() as patch:
        for name in ("open", "stat", "scandir"):
            patch.setattr(os, name, closed(getattr(os, name)))
        assert "Permission denied). Let this user read the cache" in explain("tiny")
        for command in (["list"], ["cache", "--prune"]):
            with pytest.raises(KernelError, match="leaves out part of the cache"):
                cli(*command)
    assert get_kernel("tiny").value() == "1.0.0"


@pytest.mark.parametrize(
    ("variant", "depends", "expected"),
    [
        ("torch213-cxx11-cpu-x86_64-linux", (), ["torch==2.13.*"]),
        ("torch-stable-abi210-cpu-x86_64-linux", ("einops", "yaml"), ["torch>=2.10", "einops", "PyYAML"]),
        ("torch-cpu", ("tvm-ffi",), ["torch", "apache-tvm-ffi"]),
    ],
)
def test_a_wheel_states_what_it_needs(tmp_path, variant, depends, expected):
    wheel = python_wheel(tmp_path / "dist", variant, python_depends=depends)
    assert message_from_bytes(read_core_metadata(wheel)).get_all("Requires-Dist") == expected


def test_pip_takes_the_wheel_and_the_compiler_of_the_torch_at_hand(tmp_path):
    dist = tmp_path / "dist"
    for torch in ("212", "213"):
        python_wheel(dist, f"torch{torch}-cxx11-cpu-{os.uname().machine}-linux")
    plain_wheel(dist, "torch", "2.12.0", "cuda-toolkit==13.2.1")
    for version in ("13.0.2", "13.2.1", "13.5.1"):
        plain_wheel(dist, "cuda_toolkit", version, f'nvcc=={version}; extra == "nvcc"', extra="nvcc")
        plain_wheel(dist, "nvcc", version)
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["cuda"]
    taken = pip_would_install("hub-kernels-tiny-cpu", *extra)
    assert {"hub-kernels-tiny-cpu-1.0.0+torch212", "torch-2.12.0", "nvcc-13.2.1"} <= set(taken)


def test_a_missing_package_has_the_name_that_pip_knows(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tvm_ffi", None)
    with pytest.raises(KernelError, match="needs the Python package apache-tvm-ffi"):
        get_kernel(python_wheel(tmp_path / "dist", "torch-cpu", python_depends=("tvm-ffi",)))


def test_build_and_index_print_the_pip_command(tiny, tmp_path):
    result = CliRunner().invoke(app, ["build", str(tiny), "--out", "my $wheels"], catch_exceptions=False)
    wheel, _ = result.stdout.splitlines()
    assert shlex.split(result.stderr.splitlines()[-1]) == ["pip", "install", f"./{wheel}"]
    assert cli("index", "my $wheels").endswith("  pip install --index-url URL/simple/ hub-kernels-tiny-cpu\n")


def test_export_writes_what_hugging_faces_loader_reads(tiny, tmp_path):
    kernels = pytest.importorskip("kernels")
    out = tmp_path / "local"
    for _ in range(2):
        (report,) = cli_json("export", tiny, "--out", out)
    assert [str(folder) for folder in (out / "build").iterdir()] == [report["path"]]
    assert kernels.get_local_kernel(out).value() == 7

    write(out / "build" / report["variant"] / "notes.txt", "mine")
    with pytest.raises(KernelError, match=r"notes\.txt was added.*Move it away"):
        cli("export", tiny, "--out", out)
    assert (out / "build" / report["variant"] / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("table", ["tool.hub-kernels", "tool.hub_kernels", 'tool."Hub-Kernels"'])
def test_each_spelling_of_our_table_is_read(tmp_path, monkeypatch, table, encoding):
    monkeypatch.delenv("HUB_KERNELS_SOURCES")
    text = f'[{table}]\nsources = ["dist"]\nstand-ins = {{ "org/a" = "../a", "org/b" = "b" }}\n'
    (tmp_path / "pyproject.toml").write_text(text, encoding=encoding, newline="\r\n")
    assert settings.sources() == (str(tmp_path / "dist"),)
    assert settings.stand_ins() == {"org/a": tmp_path / "../a", "org/b": "b"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[hub-kernels]\nsources = []", r"expected \[tool\.hub-kernels\], got \[hub-kernels\]"),
        ("[tool.hub-kernels]\n[tool.hub_kernels]", "2 spellings"),
        ('[tool.hub-kernels.stand-ins]\nrelu = "../relu"', "expected a Hub id with a path"),
        ('[tool.hub-kernels.stand-ins]\n"org/relu" = "hf://my/relu"', "expected a Hub id with a path"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(tmp_path, text, message):
    write(tmp_path / "pyproject.toml", text)
    with pytest.raises(KernelError, match=message):
        settings.stand_ins()
