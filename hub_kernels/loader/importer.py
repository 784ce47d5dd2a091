"""Imports a build, or a kernel's package as its own reference, without writing to disk."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from ..build.bundled import SHARED_PYTHON
from ..build.source import ops_module_text
from ..bytecode import Compiled, read_bytecode
from ..errors import KernelError
from ..formats.metadata import hash_of
from ..formats.requirements import package_and_module
from ..formats.variants import Build
from ..locks import thread_lock
from .finder import package_start, serve

_content_hashes: dict[str, str] = {}
_unfinished: dict[str, int] = {}  # a package that is being imported -> the process that began it


def import_build(build: Build, folder: Path, entry: Path | None = None) -> ModuleType:
    """`folder` has just been verified. `entry` is the cache entry around it, which may hold its bytecode."""
    _check_dependencies(build)
    # Torch ends the process if an op namespace is defined twice, so a build is imported once, by whichever loader.
    with thread_lock(build.id):
        name = build.id if build.id in sys.modules else f"_hub_kernels{build.id}"
        if module := _imported(name):
            if _content_hashes.get(build.id, build.content_hash) != build.content_hash:
                raise KernelError(f"a different build with the id {build.id} is loaded already")
            return module
        try:
            module = _import_package(name, _locations(build, folder), read_bytecode(entry) if entry else {})
        finally:
            _share_submodules(name, build.id)
        _content_hashes[build.id] = build.content_hash
        return module


def import_reference(build: Build, package: Path) -> ModuleType:
    unique = hash_of([build.version, build.source_hash, build.content_hash])[:10]
    namespace = f"_{build.name.replace('-', '_')}_universal_{unique}"
    name = f"_hub_kernels{namespace}"
    with thread_lock(namespace):
        if module := _imported(name):
            return module
        ops = sys.modules[f"{name}._ops"] = ModuleType(f"{name}._ops")
        exec(ops_module_text(namespace, None), ops.__dict__)
        return _import_package(name, [package, SHARED_PYTHON], {})  # A source folder gets the op runtime here.


def _imported(name: str) -> ModuleType | None:
    if _unfinished.get(name, os.getpid()) != os.getpid():
        raise KernelError("this process was forked in the middle of its import. Load the kernel before the fork.")
    return sys.modules.get(name)


def _check_dependencies(build: Build) -> None:
    if build.kernel_depends:
        raise KernelError(f"kernel-depends is not supported, and it needs {', '.join(build.kernel_depends)}")
    for dependency in build.python_depends:
        package, module = package_and_module(dependency)
        if module and not (module.isidentifier() and importlib.util.find_spec(module)):
            raise KernelError(f"it needs the Python package {package}, which is not installed")


def _locations(build: Build, folder: Path) -> list[Path]:
    """In the "zip" layout, an archive beside the library holds the Python files."""
    archive = folder / f"{build.id}.zip"
    if archive.is_file():
        return [archive, folder]
    return [folder if (folder / "__init__.py").is_file() else folder / build.name.replace("-", "_")]


def _import_package(name: str, locations: Sequence[Path], compiled: Compiled) -> ModuleType:
    """`locations` become the package's `__path__`. The first holds its `__init__.py`."""
    paths = [str(location.absolute()) for location in locations]
    _unfinished[name] = os.getpid()
    try:
        for folder in filter(os.path.isdir, paths):
            serve(folder, compiled)
        loader, code = package_start(name, paths[0])
        spec = importlib.util.spec_from_file_location(
            name, os.path.join(paths[0], "__init__.py"), loader=loader, submodule_search_locations=paths
        )
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        exec(code, module.__dict__)
    except BaseException as error:
        sys.modules.pop(name, None)
        if not isinstance(error, Exception):
            raise
        cause = error.__cause__ if isinstance(error.__cause__, OSError) else error  # torch hides dlopen's words
        raise KernelError(f"it failed to load: {type(cause).__name__}: {cause}") from error
    finally:
        del _unfinished[name]
    return module


def _share_submodules(name: str, build_id: str) -> None:
    """Hugging Face's loader imports a build under its id, and insists on doing so itself.

    With our submodules in place under that name, it runs `__init__.py` alone, and opens no second library.
    """
    inside = f"{name}."
    for key in [key for key in list(sys.modules) if key.startswith(inside)]:
        sys.modules.setdefault(build_id + key.removeprefix(name), sys.modules[key])
