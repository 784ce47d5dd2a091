"""A kernel's source: which files a build reads, and their hash."""

import hashlib
import os
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from ..errors import KernelError
from ..formats.documents import check_format, fields_of, read_json
from ..formats.metadata import files_under, hash_of, read_bytes
from ..formats.versions import Version, parse_release, show
from .bundled import RUNTIME, SHARED_PYTHON
from .manifest import MANIFEST, Table, read_manifest

SOURCE_RECORD = "hub-kernels-source.json"
_INCLUDE = re.compile(rb'#[ \t]*include[ \t]*(?:["<]([^">\r\n]+)[">]|(\w+))')
_RUNTIME_IMPORT = re.compile(rb"^[ \t]*from \.+(?:_runtime\b| import .*\b_runtime\b)", re.MULTILINE)
_relpath = lru_cache(os.path.relpath)  # for absolute paths


class Source:
    """Paths are relative to build.toml. Each file is read once, so a build compiles exactly what was hashed."""

    def __init__(self, folder: Path, version: Version | None = None, *, known_good: bool = False) -> None:
        self.folder = folder.resolve()
        self.manifest = read_manifest(self.folder, known_good=known_good)
        self.name = self.manifest.name
        self.version = version or (self.manifest.major, 0, 0)
        self.package = f"torch-ext/{self.manifest.python_name}"
        if self.version[0] != self.manifest.major:
            raise KernelError(
                f"expected a version of {self.name} that starts with {self.manifest.major}, as its {MANIFEST} says, "
                f"got {show(self.version)}"
            )
        self._contents: dict[str, bytes] = {}
        self._found: dict[tuple[str, str], list[str]] = {}
        self._hashes: dict[str, str] = {}

    def read(self, path: str) -> bytes:
        if path not in self._contents:
            try:
                self._contents[path] = read_bytes(f"{self.folder}/{path}")
            except OSError as error:
                raise KernelError(f"{self.name} needs {path} in {self.folder}: {error.strerror}") from error
        return self._contents[path]

    def package_files(self) -> list[str]:
        """With those of the op runtime, if the package imports it and has no copy, as a source archive does."""
        self.read(f"{self.package}/__init__.py")
        endings = "" if self.manifest.framework != "torch" else tuple(f".{ending}" for ending in self.manifest.pyext)
        names = list(files_under(self.folder / self.package))
        paths = [f"{self.package}/{name}" for name in names if name.endswith(endings) and name != "_ops.py"]
        has_runtime = any(name.startswith((f"{RUNTIME}/", f"{RUNTIME}.py")) for name in names)
        if not has_runtime and any(_RUNTIME_IMPORT.search(self.read(path)) for path in paths if path.endswith(".py")):
            for name in files_under(SHARED_PYTHON / RUNTIME):
                paths.append(f"{self.package}/{RUNTIME}/{name}")
                self._contents.setdefault(paths[-1], read_bytes(f"{SHARED_PYTHON}/{RUNTIME}/{name}"))
        return sorted(paths)

    def native_files(self, backend: str) -> list[str]:
        """The files that build.toml lists for a backend, and any others of the kernel that they include."""
        return self.included_by(self._listed(backend), backend) if backend in self.manifest.backends else []

    def included_by(self, paths: Iterable[str], backend: str) -> list[str]:
        """These files and all that they may include, whatever the preprocessor decides."""
        folders = self.include_folders(backend)
        found: set[str] = set()
        macros: set[tuple[bytes, str]] = set()  # those that are included, each with its includer's folder
        waiting = set(paths)
        while waiting:
            path = waiting.pop()
            found.add(path)
            home = os.path.dirname(path) or "."
            for name, macro in _INCLUDE.findall(self.read(path)):
                if macro:
                    macros.add((macro, home))
                else:
                    waiting.update(set(self._find(os.fsdecode(name), [home, *folders])) - found)
            if not waiting:
                for macro, home in macros:
                    waiting.update(set(self._named_by(macro, found, [home, *folders], backend)) - found)
        return sorted(found)

    def include_folders(self, backend: str) -> list[str]:
        own = (os.path.normpath(path) for table in self._tables(backend) for path in table.include)
        return sorted({"csrc", "torch-ext", *own})

    def hash(self, backend: str) -> str:
        """Covers all that a backend's build takes from the source. "universal" gives that of the Python package."""
        if backend not in self._hashes:
            document = self.manifest.document
            tables = {table.name: document["kernel"][table.name] for table in self.manifest.tables_for(backend)}
            files = self.hash_files([*self.native_files(backend), *self.package_files()])
            self._hashes[backend] = hash_of([document | {"kernel": tables}, files])
        return self._hashes[backend]

    def hash_files(self, paths: Iterable[str]) -> dict[str, str]:
        return {path: hashlib.sha256(self.read(path).replace(b"\r\n", b"\n")).hexdigest() for path in paths}

    def layout(self, paths: Iterable[str]) -> dict[str, str]:
        """Where files go in a copy, whose top is high enough for paths like "../common/x.h"."""
        paths = list(paths)
        depth = max(path.split("/").count("..") for path in paths)
        home = "/".join(self.folder.parts[1:][-depth:]) if depth else "."
        return {path: os.path.normpath(f"{home}/{path}") for path in paths}

    def _tables(self, backend: str) -> list[Table]:
        return [self.manifest.binding, *self.manifest.tables_for(backend)]

    def _listed(self, backend: str) -> list[str]:
        return [os.path.normpath(path) for table in self._tables(backend) for path in table.src]

    def _named_by(self, macro: bytes, files: Iterable[str], folders: list[str], backend: str) -> list[str]:
        """What an include of the macro may read. Unless `files` define it as strings alone, that is any listed file."""
        definition = re.compile(rb'#[ \t]*define[ \t]+%s\b[ \t]*(?:"([^"\r\n]+)")?' % macro)
        names = [name for path in files for name in definition.findall(self.read(path))]
        flags = (flag for table in self._tables(backend) for flag in (*table.cxx_flags, *table.cuda_flags))
        if not names or not all(names) or any(macro.decode() in flag for flag in flags):
            return self._listed(backend)
        return [path for name in names for path in self._find(os.fsdecode(name), folders)]

    def _find(self, name: str, folders: list[str]) -> list[str]:
        for folder in folders:
            if (folder, name) not in self._found:
                path = f"{self.folder}/{folder}/{name}"
                self._found[folder, name] = [self._relative(path)] if os.path.isfile(path) else []
        return [path for folder in folders for path in self._found[folder, name]]

    def _relative(self, path: str) -> str:
        """`os.path.relpath` is slow enough to show in a warm load, so it is asked once for each folder."""
        folder, name = os.path.split(os.path.normpath(path))
        return os.path.normpath(f"{_relpath(folder, self.folder)}/{name}")


def read_unpacked_source(top: Path) -> Source:
    """The kernel in an unpacked source archive."""
    record = read_json(top / SOURCE_RECORD)
    check_format(record, top / SOURCE_RECORD)
    with fields_of(top / SOURCE_RECORD):
        folder, version = (top / record["folder"]).resolve(), parse_release(record["version"])
    if not folder.is_relative_to(top.resolve()):
        raise KernelError(f"the source archive names the folder {record['folder']!r}, which is outside it")
    return Source(folder, version)


def runs_without_library(package: Path) -> bool:
    """A package that reports its own fallbacks is its own reference."""
    start = package / "__init__.py"
    return start.is_file() and b"set_fallback_handler" in start.read_bytes()


def ops_module_text(namespace: str, library: str | None) -> str:
    """The `_ops.py` through which a kernel's package reaches its ops. Without a library, it finds none."""
    load = f"torch.ops.load_library(os.path.join(os.path.dirname(__file__), {library!r}))\n" if library else ""
    return (
        "# Generated by hub-kernels.\n"
        "import os\n\n"
        "import torch\n\n"
        f"{load}ops = torch.ops.{namespace}\n\n\n"
        "def add_op_namespace_prefix(name: str) -> str:\n"
        f'    return f"{namespace}::{{name}}"\n'
    )
