"""Candidates that are on this machine already: installed, at a path, or in the cache."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from .. import cache
from ..errors import KernelError
from ..formats.archs import best_arch, show_archs
from ..formats.metadata import read_build, verify_build
from ..formats.variants import UNIVERSAL, Build, rank
from ..formats.versions import show
from ..sources.folder import installed_builds
from .request import Request


class Found(NamedTuple):
    """A verified build on this machine."""

    build: Build
    folder: Path
    origin: str


class Candidate(NamedTuple):
    label: str
    origin: str
    refusal: str | None = None
    obtain: Callable[[], Found] | None = None


def entry_refusal(request: Request, provenance: cache.Provenance) -> str | None:
    revision = request.query.revision
    if (
        revision
        and revision != provenance.revision
        and not (len(revision) > 6 and provenance.commit.startswith(revision))
    ):
        return f"it is not from revision {revision}"
    if not revision and not request.pin and provenance.revision:
        return f"it was fetched for revision {provenance.revision}"
    if not request.trusted and not provenance.trusted_publisher:
        return "its repo is not trusted"
    return None


def describe(build: Build) -> str:
    return " ".join(filter(None, [show(build.version), str(build.variant), show_archs(build.archs)]))


def in_place(request: Request, folders: Iterable[Path], place: str) -> Iterator[Candidate]:
    builds = []
    for folder in folders:
        try:
            builds.append((read_build(folder), folder))
        except KernelError as error:
            yield Candidate(f"{place} {folder}", "installed", str(error))
    for build, folder in sorted(builds, key=lambda pair: rank(pair[0], request.machine), reverse=True):
        if request.query.names(build.name):
            obtain = partial(_verify_in_place, request, folder)
            yield Candidate(
                f"{place} {describe(build)} in {folder.parent}", "installed", request.refusal(build), obtain
            )


def _verify_in_place(request: Request, folder: Path) -> Found:
    build = verify_build(folder)
    if refusal := request.refusal(build):
        raise KernelError(refusal)
    return Found(build, folder, "installed")


def stored_package(request: Request) -> Found | None:
    """The newest wanted build on this machine, whatever it was built for, as a reference."""
    places = [(folder, None) for folder in request.folders or installed_folders(request)]
    entries = cache.entries(request.scope, "build") if request.scope else []
    found = []
    for folder, entry in [*places, *((entry.payload, entry) for entry in entries)]:
        with suppress(KernelError, OSError):
            build = verify_build(folder)
            if entry and (build.content_hash != entry.content_hash or entry_refusal(request, entry.provenance)):
                continue
            compiled_here = entry is not None and entry.provenance.origin == "jit"
            if request.query.names(build.name) and not request.identity_refusal(build, compiled_here=compiled_here):
                found.append(Found(build._replace(variant=UNIVERSAL, archs=()), folder, "reference"))
    return max(found, key=lambda one: one.build.version, default=None)


def installed_folders(request: Request) -> list[Path]:
    return installed_builds(request.name) if request.by_name and not request.query.revision else []


class CachedBuilds:
    """Yields each of the cache's builds once, however often it is looked through."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.seen: set[Path] = set()

    def first_choices(self) -> Iterator[Candidate]:
        return self._unseen(self._suits_gpu)

    def remaining(self) -> Iterator[Candidate]:
        return self._unseen(lambda entry, build: True)

    def _unseen(self, wanted: Callable[[cache.Entry, Build], bool]) -> Iterator[Candidate]:
        for entry, build in self._builds():
            if entry.folder not in self.seen and wanted(entry, build):
                self.seen.add(entry.folder)
                obtain = partial(_verify_entry, entry, build)
                yield Candidate(f"cache {describe(build)}", "cache", self._refusal(entry, build), obtain)

    def _builds(self) -> list[tuple[cache.Entry, Build]]:
        builds = []
        for entry in cache.entries(self.request.scope, "build"):
            try:
                builds.append((entry, read_build(entry.payload)._replace(content_hash=entry.content_hash)))
            except KernelError:
                continue  # Whatever is fetched or built in its place replaces it.
        return sorted(builds, key=lambda pair: rank(pair[1], self.request.machine), reverse=True)

    def _refusal(self, entry: cache.Entry, build: Build) -> str | None:
        provenance, request = entry.provenance, self.request
        compiled_here = provenance.origin == "jit"
        if compiled_here and build.variant.cuda and provenance.cuda == show(request.machine.cuda or ()):
            # It was built beside a torch like this one, and links CUDA's runtime statically: any nvcc will do.
            request = request._replace(machine=request.machine._replace(cuda=build.variant.cuda))
        return entry_refusal(request, provenance) or request.refusal(build, compiled_here=compiled_here)

    def _suits_gpu(self, entry: cache.Entry, build: Build) -> bool:
        """Code that was chosen for an older GPU waits until nothing better can be had."""
        gpu = self.request.machine.gpu
        held = best_arch(build.archs, gpu) if gpu else None
        return not held or held.capability == gpu or entry.provenance.gpu == self.request.target_gpu


def _verify_entry(entry: cache.Entry, build: Build) -> Found:
    entry.verify()
    return Found(build, entry.payload, "cache")
