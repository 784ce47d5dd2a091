"""A project that the release built, cached and locked, under today's hub-kernels.

One kernel is compiled. The others have wheels of their released Python packages, which run their references.
"""

import json
import shutil
import warnings

import pytest
import torch
from safetensors.torch import load_file

from hub_kernels import FallbackWarning, KernelError, explain, get_kernel, loaded
from hub_kernels.build import workspace
from hub_kernels.formats.versions import show
from hub_kernels.integrations import calls
from hub_kernels.ops import _dispatch

from ..hub.conftest import cache  # noqa: F401 (a fixture that every test uses)
from ..hub.fixtures import cli, cli_json, write
from ..integrations.causal import enabled, row_of, step, tiny_causal
from ..integrations.families import tokens
from .computations import assert_agree, wave
from .release import HERE, ROOT, run

KERNELS = ("gemm", "moe", "mra", "rowwise", "ssm")
NATIVE = ("moe",)
PREPARE = f"""
import pathlib, tempfile
from hub_kernels.build import folder, plan, wheel, workspace
from hub_kernels.cli import app

def command(*words):
    app(words, standalone_mode=False)

command("lock", *{KERNELS})
command("install", *{NATIVE})
pathlib.Path("hub-kernels.lock").rename("sources.lock")
for name in {KERNELS}:
    source = workspace.member(name)
    with tempfile.TemporaryDirectory() as scratch:
        if name in {NATIVE}:
            command("build", name, "--backend", "cpu", "--out", "wheels")
        else:
            built = folder.build_folder(plan.plan_reference(source), pathlib.Path(scratch))
            wheel.write_wheel(built, pathlib.Path("wheels"))
    wheel.write_source_archive(source, pathlib.Path("archives"))
command("lock", *{KERNELS}, "--source", "wheels")
"""


@pytest.fixture(scope="module")
def project(released, tmp_path_factory):
    """It has wheels/, archives/, a cache/ with a first-use build, and locks with and without the wheels."""
    project = tmp_path_factory.mktemp("project")
    unoptimised = write(project / "cxx", '#!/bin/sh\nexec g++ "$@" -O0\n')  # It compiles sooner.
    unoptimised.chmod(0o755)
    settings = {"HUB_KERNELS_CACHE": project / "cache", "HUB_KERNELS_SOURCES": "", "CUDA_VISIBLE_DEVICES": ""}
    settings |= {"HUB_KERNELS_LOCK": project / "hub-kernels.lock", "HUB_KERNELS_JIT": 1, "CXX": unoptimised}
    run(released, "-c", PREPARE, cwd=project, **settings)
    return project


@pytest.fixture
def locked(project, monkeypatch):
    monkeypatch.setenv("HUB_KERNELS_LOCK", str(project / "hub-kernels.lock"))
    monkeypatch.setenv("HUB_KERNELS_JIT", "0")


@pytest.fixture(params=["installed", "download", "cache"])
def origin(request, project, tmp_path, monkeypatch):
    """Puts the released build of moe in one place."""
    if request.param == "installed":
        shutil.unpack_archive(*project.glob("wheels/*_moe_*.whl"), tmp_path / "site", "zip")
        monkeypatch.syspath_prepend(tmp_path / "site")
    elif request.param == "download":
        monkeypatch.setenv("HUB_KERNELS_SOURCES", str(project / "wheels"))
    else:
        shutil.copytree(project / "cache", tmp_path / "cache")
    return request.param


def test_ops_and_models_give_what_they_gave(project, released, locked, tmp_path, monkeypatch):
    monkeypatch.setenv("HUB_KERNELS_SOURCES", str(project / "wheels"))
    # Today's code finds the cache as the release leaves it.
    for code, origin in ((released, "download"), (ROOT, "cache")):
        printed = run(code, HERE / "computations.py", f"{origin}.safetensors", cwd=tmp_path, OMP_NUM_THREADS=1)
        kernels = json.loads(printed.splitlines()[-1])
        assert [kernels[name][:2] for name in KERNELS] == [["1.0.0", origin]] * len(KERNELS)
        assert not kernels["moe"][2], "the reference ran in place of native code"
    assert_agree(load_file("cache.safetensors"), load_file("download.safetensors"))


def test_the_locked_build_loads_from_each_place(origin, locked, monkeypatch):
    monkeypatch.setenv("HUB_KERNELS_STRICT", "1")
    weight = wave(2, 8, 16)
    assert get_kernel("moe").transpose_experts(weight).equal(weight.mT)
    assert get_kernel("moe", device="meta").transpose_experts(weight.to("meta")).shape == (2, 16, 8)
    assert [(one.version, one.origin) for one in loaded()] == [("1.0.0", origin), ("1.0.0", "reference")]


def test_without_a_lock_the_released_build_is_passed_over(origin):
    today = show(workspace.member("moe").version)
    assert cli_json("doctor", "moe")["kernels"]["moe"]["origin"] == "jit"
    assert f"it is version 1.0.0, and this hub-kernels needs {today}" in explain("moe")
    get_kernel("moe", device="meta")
    assert [one.version for one in loaded()] == [today]


def test_a_lock_of_shipped_sources_says_how_to_go_on(project, tmp_path, monkeypatch):
    monkeypatch.setenv("HUB_KERNELS_LOCK", shutil.copy(project / "sources.lock", str(tmp_path)))
    today = show(workspace.member("moe").version)
    with pytest.raises(
        KernelError, match=rf"pins version 1\.0\.0, and .* ships the source of {today}. Run `.*lock moe`"
    ):
        get_kernel("moe")

    monkeypatch.setenv("HUB_KERNELS_SOURCES", str(project / "archives"))
    for name in KERNELS:
        get_kernel(name, device="meta")
    cli("lock")
    get_kernel("moe", device="meta")
    assert [one.version for one in loaded()] == ["1.0.0"] * len(KERNELS) + [today]


@pytest.mark.parametrize(
    ("situation", "reason"),
    [
        ("locked wheels", "too old"),
        ("locked sources", "can't be loaded"),
        ("only moe", "no native build"),
        ("only moe, strict", "can't be loaded"),
        ("no compiler", "no native build"),
    ],
)
def test_without_todays_rowwise_a_decoder_keeps_its_stock_code(project, situation, reason, monkeypatch):
    variables = {"HUB_KERNELS_JIT": 0, "HUB_KERNELS_SOURCES": project / "wheels", "HUB_KERNELS_LOCK": "moe.lock"}
    variables |= {
        "locked wheels": {"HUB_KERNELS_LOCK": project / "hub-kernels.lock"},
        "locked sources": {
            "HUB_KERNELS_LOCK": project / "sources.lock",
            "HUB_KERNELS_JIT": 1,
            "HUB_KERNELS_SOURCES": "",
        },
        "only moe, strict": {"HUB_KERNELS_STRICT": 1},
        "no compiler": {"HUB_KERNELS_JIT": 1, "CXX": "/absent/g++", "HUB_KERNELS_SOURCES": "", "HUB_KERNELS_LOCK": ""},
    }.get(situation, {})
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    if "moe" in situation:
        cli("lock", "moe")
    monkeypatch.setattr(_dispatch, "_kernels", {})
    monkeypatch.setattr(calls, "_failures", {})

    stock = tiny_causal("qwen3")
    model, expected = enabled(stock), step(stock, tokens())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        for _ in range(2):
            got = step(model, tokens())
            assert all(torch.equal(got[name], value) for name, value in expected.items())
    assert all(reason in row_of(model, layer).reason for layer in ("Qwen3RMSNorm", "Qwen3Attention", "Qwen3MLP"))
    told = [one for one in caught if one.category is FallbackWarning and "rowwise" in str(one.message)]
    assert len(told) == 1 or situation == "locked wheels"
