"""Builds on this machine: a folder of wheels, variant folders, and installed wheels."""

import os
import sys
from pathlib import Path

from ..cache import children
from ..errors import KernelError
from ..formats.filenames import INSTALL_FOLDER, is_distribution_of
from ..formats.metadata import METADATA
from ..formats.variants import Build
from .shelf import Query, Shelf


class FolderShelf(Shelf):
    def __init__(self, path: Path, query: Query) -> None:
        super().__init__()
        if not path.exists():
            raise KernelError("the folder does not exist")
        self.folder = path.parent if path.is_file() else path
        names = [path.name] if path.is_file() else os.listdir(path)
        if not names:
            raise KernelError("the folder is empty")
        self.add_files(sorted(names), query)

    def describe(self, filename: str) -> Build:
        from ..formats.archives import read_wheel

        return read_wheel(self.folder / filename)

    def fetch(self, filename: str, workspace: Path) -> Path:
        return self.folder / filename


def installed_builds(name: str | None = None) -> list[Path]:
    """Variant folders of installed wheels: of one kernel, or of all."""
    homes = dict.fromkeys(Path(entry, INSTALL_FOLDER) for entry in sys.path if isinstance(entry, str))
    wheels = (folder for home in homes for folder in children(home) if is_distribution_of(name, folder.name))
    return [variant.absolute() for wheel in wheels for variant in variant_folders(wheel)]


def variant_folders(path: Path) -> list[Path]:
    """The folder itself if it is a build, or else the builds in it or in its build/."""
    if os.path.isfile(path / METADATA):
        return [path]
    return [folder for folder in (*children(path), *children(path / "build")) if os.path.isfile(folder / METADATA)]
