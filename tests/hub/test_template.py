"""A kernel from `new`, with real ops: its own test, `verify`, the front, and Hugging Face's loader."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch

from hub_kernels import KernelError, get_kernel
from hub_kernels import cache as cache_module
from hub_kernels.build.bundled import SHARED_PYTHON
from hub_kernels.build.source import Source, read_unpacked_source
from hub_kernels.build.wheel import write_source_archive
from hub_kernels.formats.archives import unpack_wheel
from hub_kernels.verification import Example, compare

from ..pages import DOCS, run_commands, snippets
from .fixtures import cli, cli_json, replace_in, run_python, write
from .test_build import needs_nvcc

REPO = "acme/fast-scale"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return tmp_path_factory.mktemp("template")


@pytest.fixture
def kernel(shared, monkeypatch):
    """These tests share one kernel and one cache, so that its binding is compiled once."""
    monkeypatch.setenv("HUB_KERNELS_CACHE", str(shared / "cache"))
    if not (shared / "fast-scale").exists():
        cli("new", shared / "fast-scale")
    return shared / "fast-scale"


def test_the_template_passes_its_own_test(kernel):
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=kernel, capture_output=True, text=True)
    assert "3 passed" in done.stdout, done.stdout


@needs_nvcc
def test_the_template_builds_for_cuda(kernel, monkeypatch, tmp_path):
    monkeypatch.chdir(kernel)
    assert "_sm80ptx-1.0.0" in cli("build", "--arch", "8.0+PTX", "--out", tmp_path)


@needs_nvcc
def test_the_documented_way_from_new_to_a_user(kernel, hub, monkeypatch):
    def python(*arguments):
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    (script,) = snippets(DOCS / "authoring.md", "sh")
    *_, built, published = run_commands(script, monkeypatch, python=python)
    assert built.count(".whl") == published.count(".whl") == 4 and "note:" not in published
    scale = get_kernel("ORG/fast-scale", version=1, trust_remote_code=True).scale
    assert scale(torch.ones(1), 3.0).item() == 3.0


@needs_nvcc
def test_a_launch_error_is_a_python_exception(kernel, tmp_path):
    # With its CPU binding, the CUDA build loads on any machine. No GPU is visible, so its launch fails.
    failing = shutil.copytree(kernel, tmp_path / kernel.name)
    replace_in(failing / "torch-ext/binding.cpp", "#ifdef CUDA_KERNEL", "#if 0")
    wheel, _ = cli_json("build", failing, "--arch", "8.0+PTX")["files"]
    folder = unpack_wheel(tmp_path / wheel, tmp_path / "unpacked")
    code = """
        import pathlib, sys, torch
        from hub_kernels.loader.importer import import_build
        from hub_kernels.formats.metadata import verify_build
        folder = pathlib.Path(sys.argv[1])
        try:
            import_build(verify_build(folder), folder).scale_into(torch.ones(3), 2.0, torch.ones(3))
        except RuntimeError as error:
            print(error)
    """
    assert "CUDA" in run_python(code, folder)


def test_the_exported_template_has_a_layer_for_kernelize(kernel, tmp_path):
    kernels = pytest.importorskip("kernels")
    cli("export", kernel, "--out", tmp_path / "local")
    host = kernels.use_kernel_forward_from_hub("Scale")(type("Host", (torch.nn.Module,), {"forward": lambda _, x: x}))()
    host.factor = 3.0
    with kernels.use_kernel_mapping(
        {"Scale": {"cpu": kernels.LocalLayerRepository(tmp_path / "local", layer_name="Scale")}}
    ):
        kernels.kernelize(host, mode=kernels.Mode.TRAINING, device="cpu")
    assert host(torch.ones(1)).item() == 3.0


def test_new_overwrites_nothing(tmp_path):
    write(tmp_path / "taken/notes.txt", "mine")
    with pytest.raises(KernelError, match="not empty"):
        cli("new", "taken")
    with pytest.raises(KernelError, match="lowercase"):
        cli("new", "Bad Name")
    assert os.listdir(tmp_path / "taken") == ["notes.txt"]


def test_verify_passes_a_right_kernel_and_fails_a_wrong_one(kernel, tmp_path):
    assert {report["result"] for report in cli_json("verify", kernel)} == {"ok"}
    wrong = shutil.copytree(kernel, tmp_path / kernel.name)
    replace_in(wrong / "cpu/scale.cpp", "x[i] * factor", "0")
    last = cli_json("verify", wrong, status=1)[-1]
    assert last["result"] == "failed" and last["detail"].endswith("got 1")


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.complex64])
def test_verify_compares_results_of_any_dtype(dtype):
    example = Example("op", (torch.ones(3, dtype=dtype),), {})
    assert compare(example, torch.clone, torch.clone).startswith("relative error 0")
    with pytest.raises(KernelError, match=r"got 1$"):
        compare(example, torch.zeros_like, torch.clone)


def test_verify_fails_a_wrong_backward(kernel, tmp_path):
    cli("install", kernel)
    objects = sorted(cache_module.objects_folder().iterdir())
    wrong = shutil.copytree(kernel, tmp_path / kernel.name)
    replace_in(wrong / "torch-ext/fast_scale/__init__.py", "(grad, ctx.factor)", "(grad, 2 * ctx.factor)")
    last = cli_json("verify", wrong, status=1)[-1]
    assert last["result"] == "failed" and last["detail"].startswith("gradient 1: ") and last["detail"].endswith("got 1")
    assert sorted(cache_module.objects_folder().iterdir()) == objects  # An edit of the Python compiles nothing.


def test_verify_fails_a_lost_gradient_and_a_wrong_write():
    example = Example("op", (torch.randn(3),), {})
    with pytest.raises(KernelError, match="expected a gradient"):
        compare(example, lambda x: 2 * x.detach(), lambda x: 2 * x)
    with pytest.raises(KernelError, match="argument after the call"):
        compare(example, lambda x: x.mul_(3) * 0, lambda x: x.mul_(2) * 0)


def test_a_source_archive_keeps_the_runtime_that_it_was_made_with(kernel, tmp_path, monkeypatch):
    original = Source(kernel)
    with zipfile.ZipFile(write_source_archive(original, tmp_path)) as archive:
        archive.extractall(tmp_path / "unpacked")
    later = shutil.copytree(SHARED_PYTHON, tmp_path / "later")
    write(later / "_runtime/more.py", "")
    expected = original.hash("cpu")
    monkeypatch.setattr("hub_kernels.build.source.SHARED_PYTHON", later)
    assert read_unpacked_source(tmp_path / "unpacked").hash("cpu") == expected != Source(kernel).hash("cpu")


def test_verify_finds_a_damaged_entry(tiny, cache):
    cli("install", tiny)
    next(cache.glob("v1/kernels/*/*/*/*.so")).write_bytes(b"")
    reports = cli_json("verify", tiny, status=1)
    assert [report["result"] for report in reports] == ["failed", "ok", "skipped"]
    assert "has changed" in reports[0]["detail"]


def test_list_and_doctor(shipped, monkeypatch):
    assert cli_json("doctor")["kernels"]["tiny"]["origin"] == "jit"
    cli("install", "tiny")
    assert [(report["name"], report["origin"]) for report in cli_json("list")] == [
        ("tiny", "source"),
        ("tiny", "cache"),
    ]
    assert "torch-stable-abi210-cpu" in cli("list") and "would take cache 1.0.0" in cli("doctor")
    assert "no source of it" in cli("doctor", "absent", status=1)


def test_the_first_call_of_a_process_may_be_compiled(kernel):
    code = """
        import sys, warnings, torch, hub_kernels
        from hub_kernels.ops._dispatch import kernel_for
        assert "torch._dynamo" not in sys.modules
        graphs = []
        def backend(graph, inputs):
            graphs.append(graph.code)
            return graph
        @torch.compile(fullgraph=True, backend=backend)
        def run(x):
            assert hub_kernels.ops.moe_experts is not None
            return kernel_for(sys.argv[1], x.device).scale(x, 2.0)
        results = [run(torch.ones(3)).tolist() for _ in range(2)]
        kernel_for(sys.argv[1], torch.device("meta"))
        run(torch.ones(3))
        print(results, len(graphs), "torch.ops._fast_scale_cpu" in graphs[0])
        run(torch.ones(3, dtype=torch.float64))
        print(hub_kernels.loaded()[0].fallbacks[0][0])
    """
    cli("build", kernel, "--out", kernel.parent / "dist")
    printed = run_python(code, "fast-scale", HUB_KERNELS_SOURCES=str(kernel.parent / "dist"))
    assert printed.splitlines() == ["[[2.0, 2.0, 2.0], [2.0, 2.0, 2.0]] 1 True", "scale"]


@pytest.mark.parametrize("order", ["ours theirs", "theirs ours"])
def test_both_loaders_load_our_repo_in_one_process(kernel, hub, order):
    pytest.importorskip("kernels")
    cli("build", kernel, "--out", "dist")
    cli("publish", "dist", "--repo", REPO)
    code = f"""
        import sys, torch, hub_kernels, kernels
        loaders = {{"ours": hub_kernels.get_kernel, "theirs": kernels.get_kernel}}
        for name in sys.argv[1].split():
            kernel = loaders[name]("{REPO}", version=1, trust_remote_code=True)
            print(kernel.scale(torch.ones(1), 3.0).item(), end=" ")
    """
    assert run_python(code, order) == "3.0 3.0"


def test_a_cached_download_is_verified_and_switched_off_with_no_request(kernel, hub, monkeypatch):
    cli("build", kernel, "--out", "dist")
    cli("publish", "dist", "--repo", REPO)
    cli("install", REPO, "--trust-remote-code")
    hub.requests.clear()
    assert [report["result"] for report in cli_json("verify", REPO, "--trust-remote-code")] == ["ok"] * 3
    monkeypatch.setenv("HUB_KERNELS_DISABLE", "1")
    plain = get_kernel(REPO, trust_remote_code=True)
    assert plain.scale(torch.ones(1), 3.0).item() == 3.0 and plain._runtime.DEVICE_TYPE is None
    with pytest.raises(KernelError, match="no source of it"):
        get_kernel(REPO)  # Its Python is remote code too.
    assert not hub.requests


def test_their_loader_reads_our_reference(kernel, hub, tmp_path):
    kernels = pytest.importorskip("kernels")
    cli("build", kernel, "--out", "dist")
    cli("publish", "dist", "--repo", REPO)
    for path, data in hub.repos["kernel", REPO].files("v1").items():
        if path.startswith("build/torch-universal/"):
            write(tmp_path / "snapshot" / path, data.decode())
    assert kernels.get_local_kernel(tmp_path / "snapshot").scale(torch.ones(1), 3.0).item() == 3.0
