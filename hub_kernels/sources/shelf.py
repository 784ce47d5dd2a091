"""What every source has in common: a list of builds, any one of which can be fetched."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from ..errors import KernelError
from ..formats.filenames import parse_source_name, parse_wheel_name
from ..formats.variants import Build, Machine
from ..formats.versions import Version

REPO = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)


class NoSuchVersion(KernelError):
    """A source answered, and has no wanted version of the kernel."""


class BadMetadata(KernelError):
    """One build can never load. The others of its source may."""


class Query(NamedTuple):
    name: str | None  # None takes whichever kernel the source holds
    accepts: Callable[[Version], bool]
    major: int | None = None  # if only one will do
    revision: str | None = None
    machine: Machine | None = None  # if builds for others are of no use
    kernel_repo_only: bool = False  # Trust in a publisher covers no other type of repo.

    def names(self, name: str) -> bool:
        return self.name is None or self.name == name


ANY_KERNEL = Query(None, lambda version: True)


class Shelf(ABC):
    """A source's offers for one kernel, each under its file's name."""

    repo = ""
    commit = ""

    def __init__(self) -> None:
        self.builds: dict[str, Build] = {}
        self.archives: dict[str, Version] = {}
        self.unsupported: list[str] = []

    def add_files(self, filenames: Iterable[str], query: Query) -> None:
        for filename in filenames:
            if (build := parse_wheel_name(filename)) and query.names(build.name):
                self.builds[filename] = build
            elif (archive := parse_source_name(filename)) and query.names(archive[0]):
                self.archives[filename] = archive[1]

    def versions(self) -> set[Version]:
        return {*(build.version for build in self.builds.values()), *self.archives.values()}

    def describe(self, filename: str) -> Build:
        """All that can be learnt of a build without downloading it."""
        return self.builds[filename]

    @abstractmethod
    def fetch(self, filename: str, workspace: Path) -> Path:
        """The file on this machine, checked against the hash that the source states."""

    def fetch_build(self, filename: str, workspace: Path) -> Path:
        """Returns the variant folder."""
        from ..formats.archives import unpack_wheel

        return unpack_wheel(self.fetch(filename, workspace), workspace / "wheel")

    def fetch_source(self, filename: str, workspace: Path) -> Path:
        from ..formats.archives import unpack

        return unpack(self.fetch(filename, workspace), workspace / "source")


def without_secrets(text: str) -> str:
    """Leave out the user, password and query of every URL."""
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", re.sub(r"://[^\s/]*@", "://", text))


def how_to_trust(repo: str) -> str:
    return f"If you trust it, pass trust_remote_code=True, add hf://{repo} to HUB_KERNELS_SOURCES, or lock it."
