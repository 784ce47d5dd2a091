"""The cold path: downloads and builds, each of which ends as a cache entry."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial

from .. import cache, settings
from ..build.source import Source, read_unpacked_source
from ..errors import KernelError
from ..formats.metadata import to_record, verify_build
from ..formats.variants import misfit, rank
from ..formats.versions import Version, show
from ..sources import HUB_SCHEME, open_shelf
from ..sources.shelf import Shelf, how_to_trust, without_secrets
from .candidates import Candidate, Found, entry_refusal
from .request import Request


class Acquirer:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.shelves: list[Shelf] = []
        self._asked: set[str] = set()

    def downloads(self) -> Iterator[Candidate]:
        for source in self.request.sources:
            place = without_secrets(source)
            try:
                shelf = self.open(source)
            except (KernelError, OSError) as error:
                yield Candidate(place, "download", str(error))
                continue
            for name in shelf.unsupported:
                yield Candidate(f"{name} in {place}", "download", "only torch variants are supported")
            if not shelf.builds:
                yield Candidate(place, "download", f"it has no wheel of {self.request.name}")
            ranked = sorted(shelf.builds.items(), key=lambda pair: rank(pair[1], self.request.machine), reverse=True)
            for filename, _ in ranked:
                obtain = partial(self._download, shelf, filename)
                yield Candidate(f"{filename} in {place}", "download", self._refusal(shelf, filename), obtain)

    def jit(self, *, probe: bool) -> Candidate:
        """With `probe`, says whether a build could start, and writes nothing."""
        refusal = None
        if not settings.jit():
            refusal = "HUB_KERNELS_JIT=0 forbids compiling"
        elif not self.has_source():
            refusal = self.request.why_no_source
        elif probe and (source := self.request.source):
            from ..build.plan import plan_build

            try:
                _check_pin(self.request, source, self.request.machine.backend)
                plan_build(source, self.request.machine, self.request.archs)
            except KernelError as error:
                refusal = str(error)
        return Candidate("a build from source", "jit", refusal, self._build)

    def open(self, source: str) -> Shelf:
        self._asked.add(source)
        query, pin = self.request.query, self.request.pin
        if pin and source.rstrip("/") == HUB_SCHEME + pin.repo and not query.revision:
            query = query._replace(revision=pin.commit)
        if not (self.request.trusted or settings.offline() or self._trusted_publisher):
            raise KernelError(
                f"{self.request.repo} holds code that would run on this machine, and its publisher is not trusted. "
                + how_to_trust(self.request.repo)
            )
        self.shelves.append(open_shelf(source, query._replace(kernel_repo_only=not self.request.trusted)))
        return self.shelves[-1]

    def open_unopened(self) -> None:
        """For a search that wanted no native build, and so has not met the sources yet."""
        for source in self.request.sources:
            if source not in self._asked and not self.has_source():
                with suppress(KernelError, OSError):
                    self.open(source)

    def has_source(self) -> bool:
        return bool(self.request.source or self._archives() or _cached_source(self.request))

    def source(self, backend: str, *, fetch: bool = True) -> tuple[Source, cache.Provenance]:
        """The kernel's source: on this machine, or the newest archive that the opened sources and the cache have."""
        found = (self.request.source, cache.Provenance("jit")) if self.request.source else _cached_source(self.request)
        for version, shelf, filename in self._archives()[:1] if fetch and not self.request.source else ():
            if not found or found[0].version < version:
                found = self._download_source(shelf, filename)
        if not found:
            raise KernelError(self.request.why_no_source)
        _check_pin(self.request, found[0], backend)
        return found

    @cached_property
    def _trusted_publisher(self) -> bool:
        if self.request.trusted:
            return False
        from ..sources.hub import is_trusted_publisher

        return is_trusted_publisher(self.request.repo)

    def _refusal(self, shelf: Shelf, filename: str) -> str | None:
        try:
            return self.request.refusal(shelf.builds[filename]) or self.request.refusal(shelf.describe(filename))
        except (KernelError, OSError) as error:
            return str(error)

    def _provenance(self, shelf: Shelf) -> cache.Provenance:
        return cache.Provenance(
            origin="download",
            repo=shelf.repo,
            revision=self.request.query.revision or "",
            commit=shelf.commit,
            trusted_publisher=self._trusted_publisher,
        )

    def _for_this_gpu(self, provenance: cache.Provenance) -> cache.Provenance:
        return provenance._replace(cuda=show(self.request.machine.cuda or ()), gpu=self.request.target_gpu)

    def _download(self, shelf: Shelf, filename: str) -> Found:
        with cache.workspace() as workspace:
            folder = shelf.fetch_build(filename, workspace)
            build = verify_build(folder)
            if not self.request.query.names(build.name):
                raise KernelError(f"it holds the kernel {build.name}")
            if refusal := self.request.refusal(build):
                raise KernelError(refusal)
            provenance = self._for_this_gpu(self._provenance(shelf))
            entry = cache.add(self.request.scope, "build", folder, provenance, key=to_record(build))
        return Found(build, entry.payload, "download")

    def _archives(self) -> list[tuple[Version, Shelf, str]]:
        offered = [(version, shelf, name) for shelf in self.shelves for name, version in shelf.archives.items()]
        wanted = [offer for offer in offered if _wanted(self.request, offer[0])]
        return sorted(wanted, key=lambda offer: offer[0], reverse=True)

    def _download_source(self, shelf: Shelf, filename: str) -> tuple[Source, cache.Provenance]:
        with cache.workspace() as workspace:
            folder = shelf.fetch_source(filename, workspace)
            source = read_unpacked_source(folder)
            if not self.request.query.names(source.name) or source.version != shelf.archives[filename]:
                raise KernelError(f"{filename} holds {source.name} {show(source.version)}")
            _check_pin(self.request, source, "universal")
            key = f"{filename} {source.hash('universal')}"
            entry = cache.add(self.request.scope, "source", folder, self._provenance(shelf), key=key)
        return read_unpacked_source(entry.payload), entry.provenance

    def _build(self) -> Found:
        from ..build.folder import build_folder
        from ..build.plan import plan_build

        source, provenance = self.source(self.request.machine.backend)
        plan = plan_build(source, self.request.machine, self.request.archs)
        provenance = self._for_this_gpu(provenance._replace(origin="jit"))
        with cache.workspace() as workspace:
            entry = cache.add(self.request.scope, "build", build_folder(plan, workspace), provenance, key=plan.build.id)
        build = verify_build(entry.payload)
        # The glibc floor is known only now, and matters when the build is for a described machine.
        if refusal := misfit(build, self.request.machine._replace(cuda=build.variant.cuda)):
            raise KernelError(refusal)
        return Found(build, entry.payload, "jit")


def _cached_source(request: Request) -> tuple[Source, cache.Provenance] | None:
    found = []
    for entry in cache.entries(request.scope, "source") if request.scope else ():
        try:
            entry.verify()
            source = read_unpacked_source(entry.payload)
            _check_pin(request, source, "universal")
        except (KernelError, OSError):
            continue  # A download replaces it.
        if _wanted(request, source.version) and not entry_refusal(request, entry.provenance):
            found.append((source, entry.provenance))
    return max(found, key=lambda pair: pair[0].version, default=None)


def _check_pin(request: Request, source: Source, backend: str) -> None:
    if request.pin and (refusal := request.pin.source_refusal(source.version, backend, source.hash(backend))):
        raise KernelError(f"{refusal}. If the change is intended, run `hub-kernels lock {request.name}`.")


def _wanted(request: Request, version: Version) -> bool:
    return request.query.accepts(version) and (not request.pin or request.pin.version == version)
