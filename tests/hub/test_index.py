"""Package indexes, and archives that are not what they should be."""

import re
import subprocess
import sys
import zipfile

import pytest

from hub_kernels import KernelError, explain, get_kernel, loaded
from hub_kernels.formats import archives
from hub_kernels.loader.request import make_request
from hub_kernels.loader.search import Search

from .fixtures import CUDA_VARIANT, H100, cli, cli_json, python_wheel, rewrite_zip, write
from .servers import FileServer


@pytest.fixture
def index(dist, files, monkeypatch):
    cli("index", dist)
    monkeypatch.setenv("HUB_KERNELS_SOURCES", f"{files.url}/simple")
    return files


def edit_pages(dist, pattern, replacement):
    for page in dist.glob("simple/*/index.html"):
        page.write_text(re.sub(pattern, replacement, page.read_text()))


def test_a_wheel_comes_from_an_index_once(index, restart):
    assert get_kernel("tiny").value() == 7 and loaded()[0].origin == "download"
    index.requests.clear()
    restart()
    assert get_kernel("tiny").value() == 7 and not index.requests


def test_pip_installs_from_the_index(index, tmp_path, monkeypatch):
    pytest.importorskip("pip")
    options = [
        "--isolated",
        "--no-cache-dir",
        "--disable-pip-version-check",
        "--no-deps",
        "--target",
        tmp_path / "site",
    ]
    command = [
        sys.executable,
        "-m",
        "pip",
        "install",
        *options,
        "--index-url",
        f"{index.url}/simple",
        "hub-kernels-tiny-cpu",
    ]
    monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
    subprocess.run(command, check=True, capture_output=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert get_kernel("tiny").value() == 7 and loaded()[0].origin == "installed"


def test_only_the_chosen_wheel_is_downloaded(tmp_path, files, monkeypatch):
    dist = tmp_path / "dist"
    python_wheel(dist, CUDA_VARIANT, version="1.4.0", archs="9.0a", glibc=(2, 36))
    python_wheel(dist, "torch-stable-abi214-cu130-x86_64-linux", version="1.3.0", archs="9.0a")
    python_wheel(dist, "torch-stable-abi210-cu128-x86_64-linux", version="1.2.0", archs="9.0a")
    python_wheel(dist, CUDA_VARIANT, version="1.1.0", archs="10.0")
    python_wheel(dist, CUDA_VARIANT, name="tiny-two", version="1.5.0", archs="9.0a")
    python_wheel(dist, CUDA_VARIANT, archs="8.0+PTX")
    best = python_wheel(dist, CUDA_VARIANT, archs="9.0a")
    cli("index", dist)
    monkeypatch.setenv("HUB_KERNELS_SOURCES", f"{files.url}/simple/")
    search = Search(make_request("tiny", H100))
    search.install()
    assert files.downloads(".whl") == [f"/{best.name}"]
    assert [reason.partition(",")[0] for _, reason in search.trail.refused] == [
        "needs glibc 2.36",
        "needs torch 2.14 or later",
        "built for CUDA 12.8",
        "holds code for 10.0",
    ]


def test_an_index_without_metadata_files_works(index, dist):
    edit_pages(dist, r' data-core-metadata="[^"]*"', "")
    assert get_kernel("tiny").value() == 7 and not index.downloads(".metadata")


@pytest.mark.parametrize(
    ("pattern", "replacement", "reason"),
    [
        (r"#sha256=\w{4}", "#sha256=0000", "expected the SHA-256 0000"),
        (r"#sha256=\w+", "", "gives no SHA-256"),
        (r'href="\.\./\.\.', 'href="ftp://127.0.0.1', r"expected an http\(s\) link"),
        ("<a ", '<a data-yanked="" ', "has no wheel of tiny"),
    ],
)
def test_links_that_are_not_followed_or_believed(index, dist, pattern, replacement, reason):
    edit_pages(dist, pattern, replacement)
    with pytest.raises(KernelError, match=reason):
        get_kernel("tiny")


def test_a_download_cut_off_midway_leaves_the_cache_usable(index, cache, restart, monkeypatch):
    monkeypatch.setenv("HUB_KERNELS_STRICT", "1")
    monkeypatch.setenv("HUB_KERNELS_JIT", "0")
    index.cut_off = ".whl"
    with pytest.raises(KernelError, match="cut off"):
        get_kernel("tiny")
    assert not list(cache.glob("v1/kernels/*/*")) and not list(cache.glob("v1/tmp/*"))
    index.cut_off = None
    restart()
    assert get_kernel("tiny").value() == 7


def test_retries_are_bounded(index):
    index.busy = 100
    with pytest.raises(KernelError, match="429"):
        get_kernel("tiny")
    assert len(index.requests) == 5


def test_a_login_goes_to_the_index_alone_and_is_never_shown(index, dist, monkeypatch):
    storage = FileServer(dist)
    try:
        edit_pages(dist, r'href="\.\./\.\.', f'href="{storage.url}')
        monkeypatch.setenv("HUB_KERNELS_SOURCES", index.url.replace("://", "://user:secret@") + "/simple")
        assert get_kernel("tiny").value() == 7
    finally:
        storage.stop()
    assert set(index.authorizations) == {"Basic dXNlcjpzZWNyZXQ="} and set(storage.authorizations) == {None}
    assert "secret" not in explain("tiny") + explain("absent") + cli("doctor", "tiny")


def test_indexing_again_drops_what_is_gone(index, dist):
    next(dist.glob("*.zip")).unlink()
    assert list(cli_json("index", dist)["projects"]) == ["hub-kernels-tiny-cpu"]
    assert sorted(path.name for path in (dist / "simple").iterdir()) == ["hub-kernels-tiny-cpu", "index.html"]


def test_indexing_needs_wheels(tmp_path):
    with pytest.raises(KernelError, match="expected a folder with kernel wheels"):
        cli("index", tmp_path / "absent")


@pytest.mark.parametrize("name", ["../escaped.py", "a/../../escaped.py", "..\\escaped.py", "{tmp}/escaped.py"])
def test_an_archive_that_escapes_its_folder_is_refused(dist, tmp_path, name):
    (wheel,) = dist.glob("*.whl")
    rewrite_zip(wheel, lambda files: files.update({name.format(tmp=tmp_path): b""}))
    with pytest.raises(KernelError, match="leaves its folder"):
        get_kernel(wheel)
    assert not list(tmp_path.rglob("*escaped*"))


def test_an_archive_with_a_link_is_refused(dist):
    (wheel,) = dist.glob("*.whl")
    link = zipfile.ZipInfo("link")
    link.external_attr = 0o120777 << 16
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.writestr(link, "..")
    with pytest.raises(KernelError, match="holds the link"):
        get_kernel(wheel)


@pytest.mark.parametrize("limit", ["MAX_FILES", "MAX_UNPACKED_BYTES", "MAX_DOWNLOAD_BYTES"])
def test_sizes_are_limited(index, limit, monkeypatch):
    monkeypatch.setattr(archives, limit, 3)
    with pytest.raises(KernelError, match="the limit"):
        get_kernel("tiny")


def test_bytecode_in_a_wheel_is_left_out(dist):
    def plant(files):
        package = next(name for name in files if name.endswith("__init__.py")).removesuffix("__init__.py")
        files[f"{package}planted.pyc"] = b"not covered by the digest"

    (wheel,) = dist.glob("*.whl")
    rewrite_zip(wheel, plant)
    get_kernel(wheel)
    assert not (loaded()[0].path / "planted.pyc").exists()


def test_a_file_that_is_no_wheel_is_named(tmp_path):
    with pytest.raises(KernelError, match="damaged or not a zip archive"):
        get_kernel(write(tmp_path / "hub_kernels_tiny_cpu-1.0.0-py3-none-any.whl", "<html>"))
