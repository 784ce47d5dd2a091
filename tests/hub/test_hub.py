"""Loading from the Hub: trust, caching, locks, and repos of Hugging Face's builder."""

import base64
import hashlib
import io
import json
import shutil
import subprocess
import sysconfig
import time
import uuid
import zipfile

import pytest

from hub_kernels import FallbackWarning, KernelError, explain, get_kernel, has_kernel, loaded
from hub_kernels.formats.archs import parse_archs
from hub_kernels.formats.filenames import distribution, wheel_version
from hub_kernels.formats.metadata import to_record
from hub_kernels.formats.variants import Build, parse_variant
from hub_kernels.loader.request import make_request
from hub_kernels.loader.search import Search

from .fixtures import (
    CUDA_VARIANT,
    H100,
    cli,
    cli_json,
    python_wheel,
    replace_in,
    run_python,
    run_ranks,
    snapshot,
    write_kernel,
)
from .test_loader import CPU_VARIANT, origins

REPO = "acme/tiny"


@pytest.fixture
def repo(hub, dist):
    cli("publish", dist, "--repo", REPO)
    hub.requests.clear()
    return hub.repos["kernel", REPO]


@pytest.fixture
def trusted(hub):
    hub.trusted.add("acme")


@pytest.fixture
def lock(tmp_path, monkeypatch):
    monkeypatch.delenv("HUB_KERNELS_LOCK")
    return tmp_path / "hub-kernels.lock"


def their_build(variant, code="def value():\n    return 'theirs'\n", *, zipped=False, digest=True, more=(), **extra):
    """A variant's files as Hugging Face's builder lays them out."""
    build_id = f"_theirs_cpu_{uuid.uuid4().hex[:7]}"
    files = {"__init__.py": b"from .inner import value\n", "inner/__init__.py": code.encode()}
    files.update(more)
    if zipped:
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            for name, data in files.items():
                archive.writestr(name, data)
        files = {f"{build_id}.zip": packed.getvalue()}
    metadata = {"name": "theirs", "id": build_id, "version": 1, "license": "MIT", "python-depends": []}
    metadata |= {"backend": {"type": "cpu"}} | extra
    if digest:
        hashes = {name: base64.b64encode(hashlib.sha256(data).digest()).decode() for name, data in files.items()}
        metadata["digest"] = {"algorithm": "sha256", "files": hashes}
    files["metadata.json"] = json.dumps(metadata).encode()
    return {f"build/{variant}/{name}": data for name, data in files.items()}


def test_an_untrusted_repo_is_not_even_read(hub, repo):
    with pytest.raises(KernelError, match="trust_remote_code=True"):
        get_kernel(REPO)
    assert hub.requests == [("GET", "/api/organizations/acme/overview")] and not has_kernel(REPO)


@pytest.mark.parametrize("way", ["argument", "source", "publisher", "lock"])
def test_each_way_to_trust(hub, repo, lock, monkeypatch, way):
    if way == "source":
        monkeypatch.setenv("HUB_KERNELS_SOURCES", f"hf://{REPO}")
    if way == "publisher":
        hub.trusted.add("acme")
    if way == "lock":
        cli("lock", REPO)
    assert get_kernel(REPO, trust_remote_code=way == "argument").value() == 7


def test_trusting_once_does_not_trust_forever(repo, restart, monkeypatch):
    get_kernel(REPO, trust_remote_code=True)
    for offline in ("0", "1"):
        monkeypatch.setenv("HF_HUB_OFFLINE", offline)
        with pytest.raises(KernelError, match="not trusted"):
            get_kernel(REPO)


def test_a_name_is_found_in_a_configured_repo(repo, monkeypatch):
    monkeypatch.setenv("HUB_KERNELS_SOURCES", f"hf://acme/absent,hf://{REPO}")
    assert get_kernel("tiny").value() == 7
    assert "the Hub has no repo acme/absent" in explain("tiny") and not has_kernel("other")


@pytest.mark.parametrize("offline", ["0", "1"])
def test_a_warm_load_makes_no_request_and_no_write(hub, repo, trusted, cache, restart, monkeypatch, offline):
    get_kernel(REPO, version=1)
    hub.stop()
    monkeypatch.setenv("HF_HUB_OFFLINE", offline)
    before = snapshot(cache)
    for arguments in ({"version": 1}, {"revision": repo.resolve("v1")}, {}):
        restart()
        assert get_kernel(REPO, **arguments).value() == 7 and origins() == ["cache"]
        assert "refused" not in explain(REPO)
    assert snapshot(cache) == before


def test_offline_and_down_with_an_empty_cache(hub, repo, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(KernelError, match="HF_HUB_OFFLINE is set, and the cache has nothing"):
        get_kernel(REPO)
    assert not has_kernel(REPO) and not hub.requests
    monkeypatch.delenv("HF_HUB_OFFLINE")
    hub.stop()
    with pytest.raises(KernelError, match=f"cannot read {REPO} on the Hub"):
        get_kernel(REPO, trust_remote_code=True)


def test_eight_ranks_and_a_busy_server_cause_one_download(hub, repo, trusted):
    hub.busy = 2
    lines, _ = run_ranks(8, f"print(hub_kernels.get_kernel('{REPO}').value(), hub_kernels.loaded()[0].origin)")
    assert lines == ["7 cache"] * 7 + ["7 download"]
    assert len(hub.downloads(".whl")) == 1 and len(hub.requests) <= 7
    assert not [path for _, path in hub.requests if "/tree/" in path]


def test_a_wheel_for_other_gpus_is_refused_before_download(hub, trusted, tmp_path):
    python_wheel(tmp_path / "dist", CUDA_VARIANT, archs="8.0 9.0a", glibc=(2, 32))
    cli("publish", tmp_path / "dist", "--repo", REPO)
    for target, reason in [("gpu=10.0,glibc=2.35", "the GPU is 10.0"), ("gpu=9.0,glibc=2.31", "needs glibc 2.32")]:
        with pytest.raises(KernelError, match=reason):
            cli("install", REPO, "--target", f"cuda=13.0,cpu=x86_64,{target}")
    assert not hub.downloads(".whl")
    (report,) = cli_json("install", REPO, "--target", "cuda=13.0,cpu=x86_64,gpu=9.0,glibc=2.32")
    assert (report["archs"], report["origin"]) == (["8.0", "9.0a"], "download")


def test_the_repo_alone_gives_a_build_or_the_reference(hub, dist, trusted, tiny, restart, monkeypatch):
    next(dist.glob("*.whl")).unlink()
    cli("publish", dist, "--repo", REPO)
    shutil.rmtree(tiny.parent)
    with monkeypatch.context() as patch, pytest.warns(FallbackWarning, match="CXX"):
        patch.setenv("CXX", "/absent")
        assert get_kernel(REPO).value() == "reference"
    for origin in ("jit", "cache"):
        restart()
        assert get_kernel(REPO).value() == 7 and origins() == [origin]
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert len(hub.downloads(".zip")) == 1


def test_versions_revisions_and_upgrades(hub, repo, trusted, tiny, tmp_path, restart):
    first = repo.resolve("v1")
    assert get_kernel(REPO, version=1).value() == 7
    replace_in(tiny.parent / "common/value.h", "7", "8")
    cli("build", tiny, "--out", "minor", "--version", "1.1.0")
    cli("build", write_kernel(tmp_path / "two", value=9, major=2), "--out", "major")
    for folder in ("minor", "major"):
        cli("publish", folder, "--repo", REPO)
    assert cli_json("install", REPO, "--version", 1)[0]["version"] == "1.0.0"
    assert cli_json("install", REPO, "--version", 1, "--upgrade")[0]["version"] == "1.1.0"
    restart()
    asked = [{"version": 1}, {"version": 2}, {"revision": first}, {"revision": "v1"}, {"version": "<1.1"}]
    assert [get_kernel(REPO, **arguments).value() for arguments in asked] == [8, 9, 7, 8, 7]
    with pytest.raises(KernelError, match="version branches: v1, v2"):
        get_kernel(REPO, version=3)


def test_a_changed_file_on_the_hub_is_not_loaded(repo, trusted):
    files = repo.files("v1")
    repo.commit("v1", {path: data + b"x" if path.endswith((".whl", ".zip")) else data for path, data in files.items()})
    with pytest.raises(KernelError, match="expected the SHA-256"):
        get_kernel(REPO)


def test_a_download_cut_off_midway_leaves_the_cache_usable(hub, repo, trusted, cache, restart, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # The client pauses between its own attempts.
    monkeypatch.setenv("HUB_KERNELS_JIT", "0")
    monkeypatch.setenv("HUB_KERNELS_STRICT", "1")
    hub.cut_off = ".whl"
    with pytest.raises(KernelError, match="cannot download"):
        get_kernel(REPO)
    assert not list(cache.glob("v1/kernels/*/*")) and not list(cache.glob("v1/tmp/*"))
    hub.cut_off = None
    restart()
    assert get_kernel(REPO).value() == 7


def test_choosing_among_a_thousand_wheels_reads_one_file(hub):
    files = {}
    for minor in range(100):
        for arch in parse_archs("7.5 8.0 8.6 8.7 8.9 9.0a 10.0 10.3 12.0 12.1"):
            build = Build("tiny", (1, minor, 0), parse_variant(CUDA_VARIANT), (arch,), id="_id")
            name = f"{distribution(build)}-{wheel_version(build)}-py3-none-linux_x86_64.whl"
            files[name] = {"sha256": "0", "size": 1, "build": to_record(build)}
    index = {"format": 1, "name": "tiny", "files": files, "variants": {}}
    hub.create(REPO).commit("v1", {"hub-kernels.json": json.dumps(index).encode()})
    search = Search(make_request(REPO, H100, trust_remote_code=True))
    assert search.foresee() == "download" and "cu130_sm90a-1.99.0" in search.trail.taken
    assert len(hub.requests) == 2


@pytest.mark.parametrize(
    ("stated", "cure"), [(2, "Upgrade"), ("1", "The file is damaged"), (True, "The file is damaged")]
)
def test_only_a_later_format_asks_for_an_upgrade(hub, trusted, stated, cure):
    hub.create(REPO).commit("v1", {"hub-kernels.json": json.dumps({"format": stated}).encode()})
    with pytest.raises(KernelError, match=rf"expected format 1, got {stated!r}\. {cure}"):
        get_kernel(REPO)


@pytest.mark.parametrize("layout", [{}, {"zipped": True}, {"digest": False}])
def test_a_repo_of_hugging_faces_builder(hub, trusted, lock, cache, restart, layout):
    others = ["torch29-cxx11-cpu-x86_64-linux", CUDA_VARIANT, "torch-universal", "tvm-ffi01-cpu-x86_64-linux"]
    files = {path: data for variant in others for path, data in their_build(variant, "raise SystemExit").items()}
    hub.create("acme/theirs").commit("v1", files | their_build(CPU_VARIANT, **layout))
    assert get_kernel("acme/theirs", version=1).value() == "theirs"
    assert all(CPU_VARIANT in path for _, path in hub.requests if "/build/" in path)
    assert (loaded()[0].name, loaded()[0].variant) == ("theirs", CPU_VARIANT)

    assert cli_json("lock", "acme/theirs")["kernels"][0]["builds"] == 4
    hub.stop()
    restart()
    assert get_kernel("acme/theirs").value() == "theirs" and origins() == ["cache"]


@pytest.mark.parametrize("order", ["ours theirs", "theirs ours"])
def test_both_loaders_load_their_repo_in_one_process(hub, trusted, tmp_path, order):
    pytest.importorskip("kernels")
    # Their library is a Python extension module, and an op namespace can be defined only once.
    extension = """#include <Python.h>
        static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_library"};
        PyMODINIT_FUNC PyInit__library() { return PyModule_Create(&module); }"""
    command = ["g++", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", "-x", "c++", "-", "-o", "library"]
    subprocess.run(command, input=extension, text=True, check=True)
    code = (
        "import torch\nfrom .. import _library\nops = torch.library.Library('once', 'DEF')\nvalue = _library.__file__"
    )
    files = their_build(CPU_VARIANT, code, more={"_library.abi3.so": (tmp_path / "library").read_bytes()})
    hub.create("acme/theirs").commit("v1", files)
    program = """
        import sys, hub_kernels, kernels
        loaders = {"ours": hub_kernels.get_kernel, "theirs": kernels.get_kernel}
        print(*(loaders[name]("acme/theirs", version=1).value for name in sys.argv[1].split()), sep="\\n")
    """
    first, second = run_python(program, order).splitlines()
    assert first == second and first.endswith("/_library.abi3.so")


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (their_build("torch-cpu") | {"build/torch-cpu/__init__.py": b"raise SystemExit"}, "__init__.py has changed"),
        (their_build("torch-cpu", **{"kernel-depends": [{"repo-id": "a/b"}]}), "kernel-depends .* a/b"),
        (their_build("tvm-ffi01-cpu-x86_64-linux"), "tvm-ffi01.*only torch variants"),
        ({"build/torch-cpu/__init__.py": b""}, "has no build/torch-cpu/metadata.json"),
    ],
)
def test_their_builds_that_cannot_load(hub, trusted, files, reason):
    hub.create("acme/theirs").commit("v1", files)
    with pytest.raises(KernelError, match=reason):
        get_kernel("acme/theirs")


def test_their_archs_are_checked_before_download(hub, trusted):
    backend = {"type": "cuda", "archs": ["8.0", "9.0a"]}
    hub.create("acme/theirs").commit("v1", their_build(CUDA_VARIANT, backend=backend))
    with pytest.raises(KernelError, match=r"the GPU is 10\.0"):
        Search(make_request("acme/theirs", H100._replace(gpu=(10, 0)))).install()
    assert not hub.downloads(".py")


def test_a_lock_holds_the_version_until_it_is_renewed(repo, lock, tiny, restart):
    cli("lock", REPO)
    replace_in(tiny.parent / "common/value.h", "7", "8")
    cli("build", tiny, "--out", "next", "--version", "1.1.0")
    cli("publish", "next", "--repo", REPO)
    assert get_kernel(REPO).value() == 7
    with pytest.raises(KernelError):
        get_kernel(REPO, version="1.1")
    assert cli_json("lock")["kernels"][0]["version"] == "1.1.0"
    assert get_kernel(REPO).value() == 8


def test_a_lock_refuses_other_contents_under_the_same_version(dist, lock, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HUB_KERNELS_SOURCES", str(dist))
    cli("lock", "tiny")
    replace_in(tiny.parent / "common/value.h", "7", "8")
    replace_in(tiny / "torch-ext/tiny/__init__.py", "SALT", "PEPPER")
    cli("build", tiny, "--out", dist)
    with monkeypatch.context() as patch:
        patch.setenv("HUB_KERNELS_LOCK", "")
        assert get_kernel("tiny").value() == 8  # Now the cache has it too.
    assert get_kernel("tiny").value() == 7  # Built from the source that locking fetched.
    assert "cache 1.0.0" in explain("tiny")
    monkeypatch.setenv("HUB_KERNELS_CACHE", str(tmp_path / "empty"))
    with pytest.raises(KernelError, match=r"(?s)content hash is not in the lock.*source hash is not in the lock"):
        get_kernel("tiny")


def test_a_lock_covers_a_shipped_kernels_source(shipped, tiny, lock, restart, monkeypatch):
    monkeypatch.setenv("HUB_KERNELS_STRICT", "1")
    cli("lock", "tiny")
    lock.write_text(lock.read_text(), encoding="utf-8-sig", newline="\r\n")
    for origin in ("jit", "cache"):
        restart()
        assert get_kernel("tiny").value() == 7 and origins() == [origin]
    shutil.rmtree(lock.parent / "cache")
    replace_in(tiny.parent / "common/value.h", "7", "8")
    restart()
    with pytest.raises(KernelError, match="run `hub-kernels lock tiny`"):
        get_kernel("tiny")


def test_a_failed_lock_leaves_the_file_as_it_was(hub, repo, lock):
    cli("lock", REPO)
    before = lock.read_bytes()
    hub.stop()
    with pytest.raises(KernelError, match="cannot lock"):
        cli("lock")
    assert lock.read_bytes() == before
