"""The resolution order: installed wheel, cache, configured sources, a build from source, the reference."""

import warnings
from collections.abc import Callable, Generator
from contextlib import closing, nullcontext
from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from .. import cache, settings
from ..build.source import Source, runs_without_library
from ..errors import FallbackWarning, KernelError
from ..formats.variants import UNIVERSAL, Build
from .candidates import CachedBuilds, Candidate, Found, in_place, installed_folders, stored_package
from .importer import import_build, import_reference
from .request import Request

if TYPE_CHECKING:
    from .acquire import Acquirer

_SHOWN_REFUSALS = 30
Result = TypeVar("Result")


class Trail:
    """What became of each candidate."""

    def __init__(self, request: Request) -> None:
        name = f"{request.name}, which stands for {request.stands_for}," if request.stands_for else request.name
        self.heading = f"{name} on {request.machine}"
        self.refused: list[tuple[str, str]] = []
        self.taken: str | None = None

    def __str__(self) -> str:
        refused = self.refused
        if len(refused) > _SHOWN_REFUSALS:
            half = _SHOWN_REFUSALS // 2
            refused = [*refused[:half], (f"{len(refused) - 2 * half} more", "not shown"), *refused[-half:]]
        lines = [f"refused {label}: {reason}" for label, reason in refused]
        lines += [self.taken] if self.taken else []
        return "\n  ".join([self.heading, *(line.replace("\n", "\n    ") for line in lines)])


class Resolution(NamedTuple):
    module: ModuleType
    found: Found
    trail: Trail


class Search:
    """One pass through the resolution order."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.trail = Trail(request)

    def load(self) -> Resolution:
        if self._reference_on_purpose():
            return self._load_reference()
        if resolution := self._first_taken(self._load):
            return resolution
        if settings.strict():
            raise KernelError(f"no native build, and HUB_KERNELS_STRICT=1 forbids the reference: {self.trail}")
        resolution = self._load_reference()
        advice = "To get a native kernel, fix one of these problems, install a wheel, or set HUB_KERNELS_SOURCES."
        warnings.warn(f"running in plain PyTorch: {self.trail}\n{advice}", FallbackWarning, stacklevel=2)
        return resolution

    def load_native(self) -> Resolution:
        if resolution := self._first_taken(self._load):
            return resolution
        raise KernelError(f"no native build of {self.trail}")

    def install(self, *, refresh: bool = False) -> Found:
        """Fetch or build without importing, so the machine may be a described one. `refresh` asks the sources first."""
        if found := self._first_taken(_obtain, refresh=refresh):
            return found
        raise KernelError(f"no native build of {self.trail}")

    def foresee(self) -> str | None:
        """The origin that `load` would end at, or None if it would raise. Nothing is downloaded, built or loaded."""
        if not self._reference_on_purpose():
            if origin := self._first_taken(_origin_if_sound, acting=False):
                return origin
            if settings.strict():
                self.trail.refused.append(("the reference", "HUB_KERNELS_STRICT=1 forbids it"))
                return None
        if not self.reference(fetch=False):
            return None
        self.trail.taken = "would take the reference"
        return "reference"

    def reference(self, *, fetch: bool = True) -> Found | None:
        """The kernel's package, to be run with no library: from its source, or else from any build that is here."""
        try:
            stored = None if self._acquirer.has_source() else stored_package(self.request)
            if not stored and fetch and not settings.disabled():
                self._acquirer.open_unopened()
            found = stored or package_of(self._acquirer.source("universal", fetch=fetch)[0])
            if runs_without_library(found.folder):
                return found
            refusal = "the kernel has none"
        except (KernelError, OSError) as error:
            refusal = str(error)
        self.trail.refused.append(("the reference", refusal))
        return None

    @cached_property
    def _acquirer(self) -> "Acquirer":
        from .acquire import Acquirer

        return Acquirer(self.request)

    def _candidates(self, *, acting: bool, refresh: bool) -> Generator[Candidate, None, None]:
        """Lazily, so that a warm load stops before anything remote is imported."""
        request = self.request
        if request.folders:
            yield from in_place(request, request.folders, "local")
            return
        cached = CachedBuilds(request)
        if not refresh:
            yield from in_place(request, installed_folders(request), "installed")
            yield from cached.first_choices()
        if failure := cache.read_failure(request.scope):
            yield Candidate("the cache", "cache", failure)
        has_work = acting and (request.sources or (settings.jit() and request.source))
        with cache.one_at_a_time(request.scope) if has_work else nullcontext():
            if not refresh:
                yield from cached.first_choices()  # The process that we waited for may have added one.
            yield from self._acquirer.downloads()
            yield self._acquirer.jit(probe=not acting)
        yield from cached.remaining()

    def _first_taken(
        self, take: Callable[[Candidate], Result], *, acting: bool = True, refresh: bool = False
    ) -> Result | None:
        with closing(self._candidates(acting=acting, refresh=refresh)) as candidates:
            for candidate in candidates:
                refusal = candidate.refusal
                if refusal is None:
                    try:
                        result = take(candidate)
                    except (KernelError, OSError) as error:
                        refusal = str(error)
                    else:
                        self.trail.taken = f"{'took' if acting else 'would take'} {candidate.label}"
                        return result
                self.trail.refused.append((candidate.label, refusal))
        return None

    def _load(self, candidate: Candidate) -> Resolution:
        found = _obtain(candidate)
        entry = None if found.origin == "installed" else found.folder.parent
        return Resolution(import_build(found.build, found.folder, entry), found, self.trail)

    def _reference_on_purpose(self) -> bool:
        if settings.disabled():
            self.trail.refused.append(("native builds", "HUB_KERNELS_DISABLE=1 switches them off"))
        elif self.request.machine.backend == "meta":
            self.trail.refused.append(("native builds", "meta tensors need none"))
        return bool(self.trail.refused)

    def _load_reference(self) -> Resolution:
        found = self.reference()
        if found is None:
            raise KernelError(f"cannot load {self.trail}")
        module = import_reference(found.build, found.folder)
        self.trail.taken = "took the reference"
        return Resolution(module, found, self.trail)


def package_of(source: Source) -> Found:
    build = Build(source.name, source.version, UNIVERSAL, source_hash=source.hash("universal"))
    return Found(build, source.folder / source.package, "reference")


def _obtain(candidate: Candidate) -> Found:
    assert candidate.obtain is not None
    return candidate.obtain()


def _origin_if_sound(candidate: Candidate) -> str:
    return _obtain(candidate).origin if candidate.origin in ("installed", "cache") else candidate.origin
