"""Makes Python import a kernel's modules from the files as they were at its load, however late it asks for them.

No bytecode file in those folders is read, and none is written.
"""

import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, FileFinder, ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

from ..bytecode import Compiled, code_of, read_sources

_finders: dict[str, "_Finder"] = {}  # by the real path of each folder


def serve(top: str, compiled: Compiled) -> None:
    """Take over all imports from a folder, given by its absolute path, and from the folders under it."""
    sources = read_sources(Path(top))
    for folder, _, _ in os.walk(top, followlinks=True):
        _finders[os.path.realpath(folder)] = sys.path_importer_cache[folder] = _Finder(folder, sources, compiled)


def package_start(name: str, location: str) -> tuple[SourceFileLoader, CodeType]:
    """The loader and the code of the `__init__.py` in a folder that is served, or in an archive."""
    path = os.path.join(location, "__init__.py")
    if os.path.isfile(location):
        import zipimport

        # The digest covers an archive whole, with any bytecode in it.
        return SourceFileLoader(name, path), zipimport.zipimporter(location).get_code("__init__")
    if not (loader := _finder_for(location).loader_of(name, path)):
        raise ImportError(f"there is no {path}")
    return loader, loader.get_code()


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, source: bytes, compiled: Compiled) -> None:
        super().__init__(name, path)
        self._source, self._compiled = source, compiled

    def get_code(self, fullname: str | None = None) -> CodeType:
        return code_of(self._source, self.path, self._compiled)


class _Finder(FileFinder):
    def __init__(self, folder: str, sources: dict[str, bytes], compiled: Compiled) -> None:
        super().__init__(folder, (ExtensionFileLoader, EXTENSION_SUFFIXES))
        self._sources, self._compiled = sources, compiled

    def loader_of(self, name: str, path: str) -> _Loader | None:
        return _Loader(name, path, self._sources[path], self._compiled) if path in self._sources else None

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> ModuleSpec | None:
        stem = os.path.join(self.path, fullname.rpartition(".")[2])
        for path in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
            if loader := self.loader_of(fullname, path):
                return spec_from_file_location(fullname, path, loader=loader)
        return super().find_spec(fullname, target)  # an extension module, or a folder with no `__init__.py`


def _finder_for(path: str) -> _Finder:
    """Python asks this about a folder that is missing from its cache of finders, or is spelled another way there."""
    if finder := _finders.get(os.path.realpath(path)):
        return finder
    raise ImportError("not a kernel's folder", path=path)


sys.path_hooks.insert(0, _finder_for)
