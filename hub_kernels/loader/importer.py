"""Imports a build, or a kernel's package as its own reference, without writing to disk."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from ..build.source import ops_module_text
from ..errors import KernelError
from ..metadata import hash_of
from ..variants import Build

# The modules that Hugging Face's closed list of python-depends stands for.
_DEPENDENCY_MODULES = {"nvidia-cutlass-dsl": "cutlass", "tvm-ffi": "tvm_ffi", "onednn": None}
_content_hashes: dict[str, str] = {}


def import_build(build: Build, folder: Path) -> ModuleType:
    _check_dependencies(build)
    # Torch ends the process if an op namespace is defined twice, so a build is imported once, by whichever loader.
    name = build.id if build.id in sys.modules else f"_hub_kernels{build.id}"
    if name in sys.modules:
        if _content_hashes.get(build.id, build.content_hash) != build.content_hash:
            raise KernelError(f"a different build with the id {build.id} is loaded already")
        return sys.modules[name]
    try:
        module = _import_package(name, *_package_code(build, folder))
    finally:
        _share_submodules(name, build.id)
    _content_hashes[build.id] = build.content_hash
    return module


def import_reference(build: Build, package: Path) -> ModuleType:
    namespace = f"_{build.name.replace('-', '_')}_universal_{hash_of([build.source_hash, build.content_hash])[:10]}"
    name = f"_hub_kernels{namespace}"
    if name in sys.modules:
        return sys.modules[name]
    ops = sys.modules[f"{name}._ops"] = ModuleType(f"{name}._ops")
    exec(ops_module_text(namespace, None), ops.__dict__)
    return _import_package(name, package, None)


def _check_dependencies(build: Build) -> None:
    if build.kernel_depends:
        raise KernelError(f"kernel-depends is not supported, and it needs {', '.join(build.kernel_depends)}")
    for dependency in build.python_depends:
        module = _DEPENDENCY_MODULES.get(dependency, dependency.replace("-", "_"))
        if module and not (module.isidentifier() and importlib.util.find_spec(module)):
            raise KernelError(f"it needs the Python package {dependency}, which is not installed")


def _package_code(build: Build, folder: Path) -> tuple[Path, Path | None]:
    """The package's folder, and the archive that holds its Python files in the "zip" layout."""
    archive = folder / f"{build.id}.zip"
    if archive.is_file():
        return folder, archive
    return folder if (folder / "__init__.py").is_file() else folder / build.name.replace("-", "_"), None


def _import_package(name: str, folder: Path, archive: Path | None) -> ModuleType:
    locations = [str(path) for path in (folder, archive) if path]
    spec = importlib.util.spec_from_file_location(
        name, f"{locations[-1]}/__init__.py", submodule_search_locations=locations
    )
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        with _no_bytecode():
            if archive:
                import zipimport

                exec(zipimport.zipimporter(str(archive)).get_code("__init__"), module.__dict__)
            else:
                spec.loader.exec_module(module)
    except BaseException as error:
        del sys.modules[name]
        if not isinstance(error, Exception):
            raise
        cause = error.__cause__ if isinstance(error.__cause__, OSError) else error  # torch hides dlopen's words
        raise KernelError(f"it failed to load: {type(cause).__name__}: {cause}") from error
    return module


def _share_submodules(name: str, build_id: str) -> None:
    """Hugging Face's loader imports a build under its id, and insists on doing so itself.

    With our submodules in place under that name, it runs `__init__.py` alone, and opens no second library.
    """
    for key, module in list(sys.modules.items()):
        if key.startswith(f"{name}."):
            sys.modules.setdefault(build_id + key.removeprefix(name), module)


@contextmanager
def _no_bytecode() -> Iterator[None]:
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = before
