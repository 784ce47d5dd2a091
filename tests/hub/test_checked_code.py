"""Only code that a digest covers may run: no bytecode that lies beside it, however late it is imported."""

import builtins
import compileall
import importlib
import inspect
import py_compile
import shutil
import sys
import zipfile

import pytest

from hub_kernels import get_kernel, loaded
from hub_kernels.loader import importer
from hub_kernels.loader.request import make_request
from hub_kernels.loader.search import Search
from hub_kernels.machine import this_machine

from .fixtures import replace_in, snapshot, write

LATE = "def answer():\n    return 'right'\n"
IMPORTS = """
from .early import answer

def late():
    from .inner.loose.late import answer
    return answer()
"""


@pytest.fixture
def tiny(tiny):
    """With a module that is imported at once, and one that is imported late, under a folder with no `__init__.py`."""
    package = tiny / "torch-ext/tiny"
    write(package / "__init__.py", (package / "__init__.py").read_text() + IMPORTS)
    write(package / "inner/__init__.py", "")
    write(package / "early.py", LATE)
    write(package / "inner/loose/late.py", LATE)
    return tiny


def install(name):
    return Search(make_request(name, this_machine())).install()


@pytest.fixture(params=["entry", "installed", "variant folder", "source folder", "unpacked source"])
def place(request, tiny, dist, cache, tmp_path, monkeypatch):
    """A package's folder, and a function that loads it from there."""
    if request.param == "entry":
        return install(tiny).folder, lambda: get_kernel(tiny)
    if request.param == "source folder":
        return tiny / "torch-ext/tiny", lambda: get_kernel(tiny, device="meta")
    if request.param == "unpacked source":
        monkeypatch.setenv("HUB_KERNELS_SOURCES", str(dist))
        found = Search(make_request("tiny", this_machine())).reference()
        assert found.folder.is_relative_to(cache)
        return found.folder, lambda: get_kernel("tiny", device="meta")
    with zipfile.ZipFile(next(dist.glob("*.whl"))) as archive:
        archive.extractall(tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "site")
    (folder,) = tmp_path.glob("site/hub_kernels_builds/*/*")
    return folder, lambda: get_kernel("tiny" if request.param == "installed" else folder)


@pytest.mark.parametrize("damage", ["cut", "flipped", "without a source"])
def test_pythons_own_bytecode_never_runs(place, tmp_path, damage):
    folder, load = place
    compileall.compile_dir(folder, quiet=2)  # as pip does, and as caches of 0.1.0 hold it
    for file in folder.rglob("*.pyc"):
        data = file.read_bytes()
        file.write_bytes(data[: len(data) // 2] if damage == "cut" else data.replace(b"right", b"rigit"))
    if damage == "without a source":  # Python prefers such a package to early.py.
        py_compile.compile(write(tmp_path / "wrong.py", "raise SystemExit"), folder / "early/__init__.pyc")
    kernel = load()
    assert (kernel.answer(), kernel.late()) == ("right", "right") and loaded()[0].path == folder
    with pytest.raises(ImportError):
        py_compile.compile(write(tmp_path / "wrong.py", "raise SystemExit"), folder / "inner/added.pyc")
        importlib.invalidate_caches()
        importlib.import_module(".inner.added", kernel.__name__)


def test_a_late_import_gets_what_was_checked_and_writes_nothing(place, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    folder, load = place
    kernel = load()
    replace_in(folder / "inner/loose/late.py", "right", "wrong")
    sys.path_importer_cache.clear()
    before = snapshot(folder)
    assert kernel.late() == "right"
    assert snapshot(folder) == before and not list(folder.rglob("__pycache__"))


def test_a_kernel_that_extends_the_path_is_served_too(tiny, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write(tiny / "torch-ext/tiny/vendored/tiny_vendored.py", LATE)
    start = "import sys\nsys.path.append(__path__[0] + '/inner/../vendored')\nfrom tiny_vendored import answer\n"
    write(tiny / "torch-ext/tiny/__init__.py", start)
    folder = install(tiny).folder
    compileall.compile_dir(folder, quiet=2)
    (file,) = folder.glob("vendored/__pycache__/*")
    file.write_bytes(file.read_bytes().replace(b"right", b"rigit"))
    assert get_kernel(tiny).answer() == "right"


def test_a_package_may_have_several_folders(tmp_path):
    write(tmp_path / "first/__init__.py", "from .shared.late import answer\n")
    write(tmp_path / "second/shared/__init__.py", "")
    write(tmp_path / "second/shared/late.py", LATE)
    assert importer._import_package("_two_folders", [tmp_path / "first", tmp_path / "second"], {}).answer() == "right"
    assert not list(tmp_path.rglob("__pycache__"))


@pytest.mark.parametrize("state", ["sound", "moved", "absent", "cut", "flipped"])
def test_an_entrys_bytecode_is_used_only_while_it_is_sound(tiny, cache, tmp_path, monkeypatch, state):
    (file,) = install(tiny).folder.parent.glob("bytecode.*")
    data = file.read_bytes()
    assert b"right" in data
    file.write_bytes({"cut": data[:-9], "flipped": data.replace(b"right", b"rigit")}.get(state, data))
    if state == "absent":
        file.unlink()
    if state == "moved":
        monkeypatch.setenv("HUB_KERNELS_CACHE", str(shutil.move(cache, tmp_path / "moved")))
    compiled, real = [], compile
    monkeypatch.setattr(builtins, "compile", lambda *args, **kwargs: compiled.append(args[1]) or real(*args, **kwargs))
    kernel = get_kernel(tiny)
    assert (kernel.answer(), kernel.late(), loaded()[0].origin) == ("right", "right", "cache")
    assert (str(loaded()[0].path / "early.py") in compiled) == (state not in ("sound", "moved"))
    assert kernel.answer.__code__.co_filename == str(loaded()[0].path / "early.py")
    assert inspect.getsource(kernel.answer) == LATE


@pytest.mark.parametrize(
    ("pattern", "old", "new"),
    [
        ("*/inner/loose/late.py", "right", "rigit"),
        ("*/metadata.json", '"1.0.0"', '"1.2.0"'),
        ("*/metadata.json", '"source-hash": "', '"source-hash": "0'),
        ("entry.json", '"kind": "build"', '"kind": "bujld"'),
        ("entry.json", '"revision": ""', '"revision": "0"'),
    ],
)
def test_a_flipped_entry_is_replaced_once(shipped, cache, pattern, old, new):
    install("tiny")
    replace_in(*cache.glob(f"v1/kernels/*/*/{pattern}"), old, new)
    assert [(one.origin, one.build.version) for one in map(install, ["tiny"] * 2)] == [
        ("jit", (1, 0, 0)),
        ("cache", (1, 0, 0)),
    ]
