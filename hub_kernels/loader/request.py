"""Turns `get_kernel`'s arguments and the settings into one description of what is wanted."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .. import settings
from ..build import workspace
from ..build.manifest import MANIFEST, NAME
from ..build.source import Source
from ..cache import children, entries
from ..errors import KernelError
from ..formats.archs import Arch, best_arch
from ..formats.documents import fields_of
from ..formats.lockfile import Pin, read_lock
from ..formats.metadata import hash_of, read_build
from ..formats.variants import Build, Machine, misfit
from ..formats.versions import Version, matcher, show
from ..machine import jit_archs
from ..sources import HUB_SCHEME
from ..sources.folder import variant_folders
from ..sources.shelf import REPO, Query

Name = str | os.PathLike[str]


class Request(NamedTuple):
    name: str  # as the user gave it
    scope: str  # in the cache
    query: Query
    machine: Machine
    archs: tuple[Arch, ...] = ()  # what a build here would target
    sources: tuple[str, ...] = ()
    source: Source | None = None  # if it is on this machine
    folders: tuple[Path, ...] = ()  # variant folders that a path holds
    repo: str = ""
    trusted: bool = True
    pin: Pin | None = None
    by_name: bool = False
    shipped: Source | None = None  # what hub-kernels has under this name, even if another version is wanted
    stands_for: str = ""  # the Hub id that was asked for, if the project has put this kernel in its place

    @property
    def target_gpu(self) -> str:
        """Cache entries remember this, since the best build for one GPU may be a poor one for the next."""
        return " ".join(show(arch.capability) for arch in self.archs)

    @property
    def why_no_source(self) -> str:
        if not (self.pin and self.shipped and self.pin.version != self.shipped.version):
            return "no source of it is at hand"
        pinned, shipped = show(self.pin.version), show(self.shipped.version)
        return (
            f"the lock file pins version {pinned}, and this hub-kernels ships the source of {shipped}. Run "
            f"`hub-kernels lock {self.name}` to move on, or put the wheel or source archive of {pinned} in a source."
        )

    def refusal(self, build: Build, *, compiled_here: bool = False) -> str | None:
        """Why this build is not the kernel asked for, or cannot run here."""
        return (
            self.identity_refusal(build, compiled_here=compiled_here)
            or misfit(build, self.machine)
            or self._source_refusal(build)
            or self._tier_refusal(build)
        )

    def identity_refusal(self, build: Build, *, compiled_here: bool = False) -> str | None:
        """The reasons that hold on every machine."""
        if not self.query.accepts(build.version):
            wanted = f"this hub-kernels needs {show(self.source.version)}" if self.source else "it was not asked for"
            if self.pin and self.query.accepts(self.pin.version):
                wanted = f"the lock file pins version {show(self.pin.version)}"
            return f"it is version {show(build.version)}, and {wanted}"
        return self.pin.refusal(build, compiled_here=compiled_here) if self.pin else None

    def _source_refusal(self, build: Build) -> str | None:
        source = self.source
        comparable = source and build.source_hash and build.version == source.version and not self.pin
        if source and comparable and build.source_hash != source.hash(self.machine.backend):
            return f"it was built from other sources than those in {source.folder}"
        return None

    def _tier_refusal(self, build: Build) -> str | None:
        gpu, source = self.machine.gpu, self.source or self.shipped
        if not (gpu and source and any(table.tier for table in source.manifest.tables)):
            return None
        held = best_arch(build.archs, gpu)
        if held and held.capability > self.archs[0].capability:
            return f"it would run its {held} code, and TORCH_CUDA_ARCH_LIST asks for {self.archs[0]}"
        return None


def make_request(
    name: Name,
    machine: Machine,
    *,
    version: int | str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    sources: tuple[str, ...] | None = None,
    use_lock: bool = True,
) -> Request:
    if not isinstance(name, str | os.PathLike):
        raise KernelError(f'expected a kernel\'s name, "org/repo" or a path, got {name!r}')
    major = re.fullmatch(r"v?(\d+)[\d.]*", str(version))
    query = Query(None, matcher(version), int(major[1]) if major else None, revision, machine)
    request = Request(os.fspath(name), "", query, machine, jit_archs(machine))
    if is_path(name):
        return _for_path(request, Path(name).expanduser().resolve(), version)
    request = request._replace(name=canonical(name), sources=settings.sources() if sources is None else sources)
    if use_lock and (lock := settings.lock_file()):
        request = request._replace(pin=read_lock(lock).get(request.name))
    if REPO.fullmatch(request.name):
        if stand_in := _stand_in(request):
            try:
                other = make_request(stand_in, machine, version=version, sources=request.sources, use_lock=use_lock)
            except KernelError as error:
                raise KernelError(f"cannot use the stand-in for {request.name}: {error}") from None
            return other._replace(stands_for=request.name)
        return _for_repo(request, trust_remote_code)
    if not NAME.fullmatch(request.name):
        raise KernelError(f'expected a kernel\'s name such as "moe", "org/repo" or a path, got {name!r}')
    return _for_name(request, any_version=version is not None or revision is not None)


def is_path(name: Name) -> bool:
    return not isinstance(name, str) or name.startswith((".", "/", "~")) or ("/" in name and os.path.exists(name))


def canonical(name: Name) -> str:
    if is_path(name):
        return str(Path(name).expanduser().resolve())
    text = str(name).removeprefix(HUB_SCHEME)
    return text if "/" in text else text.replace("_", "-")


def scope_of(repo: str) -> str:
    return repo.replace("/", "@")


def is_among(repo: str, sources: tuple[str, ...]) -> bool:
    return HUB_SCHEME + repo in (source.rstrip("/") for source in sources)


def has_stand_in(repo: str) -> bool:
    return any(key.partition("@")[0] == repo for key in settings.stand_ins())


def _stand_in(request: Request) -> Name | None:
    """Once a Hub id has a stand-in, the Hub is never asked for it."""
    repo, revision = request.name, request.query.revision
    if not has_stand_in(repo):
        return None
    if request.pin:
        raise KernelError(f"{repo} is locked and has a stand-in too. Take it out of the lock file or the stand-ins.")
    key = f"{repo}@{revision}" if revision else repo
    if (stand_in := settings.stand_ins().get(key)) is None:
        raise KernelError(f'{repo} has a stand-in, but not for the revision that was asked for. Add one for "{key}".')
    return stand_in


def _for_name(request: Request, *, any_version: bool) -> Request:
    query, shipped = request.query._replace(name=request.name), workspace.member(request.name)
    source = None
    if shipped:
        query = _for_shipped(query, shipped.version, request.pin, any_version=any_version)
        pinned = request.pin.version if request.pin else shipped.version
        if not query.revision and query.accepts(shipped.version) and pinned == shipped.version:
            source = shipped
    sources = request.sources
    if request.pin and request.pin.repo and HUB_SCHEME + request.pin.repo not in sources:
        sources += (HUB_SCHEME + request.pin.repo,)
    return request._replace(
        scope=request.name, query=query, source=source, sources=sources, by_name=True, shipped=shipped
    )


def _for_shipped(query: Query, shipped: Version, pin: Pin | None, *, any_version: bool) -> Query:
    """An earlier version has faults that the shipped one mends, so it runs only if it is locked or asked for."""
    asked, pinned = query.accepts, pin.version if pin else None
    if query.revision or not asked(shipped):
        return query
    if not any_version:  # The ops work with every version of the kernel's major version.
        query, asked = query._replace(major=shipped[0]), matcher(shipped[0])
    return query._replace(accepts=lambda version: asked(version) and (version >= shipped or version == pinned))


def _for_repo(request: Request, trust_remote_code: bool) -> Request:
    if not isinstance(trust_remote_code, bool):
        raise KernelError(f"expected trust_remote_code to be True or False, got {trust_remote_code!r}")
    return request._replace(
        scope=scope_of(request.name),
        sources=(HUB_SCHEME + request.name,),
        repo=request.name,
        trusted=trust_remote_code or is_among(request.name, request.sources) or request.pin is not None,
    )


def _local_scope(source: Source) -> str:
    return f"{source.name}.local"


def _source_at(path: Path, backend: str) -> Source:
    """A source that the cache has a build of was checked then."""
    with suppress(KernelError), fields_of(path):
        source = Source(path, known_good=True)
        builds = (read_build(entry.payload) for entry in entries(_local_scope(source), "build"))
        if any(build.source_hash == source.hash(backend) for build in builds):
            return source
    return Source(path)


def _for_path(request: Request, path: Path, wanted: int | str | None) -> Request:
    if request.query.revision:
        raise KernelError(f"a revision belongs to a Hub repo, and {path} is a path")
    if not path.exists():
        raise KernelError(f"{path} does not exist; expected a kernel's source or build")
    request = request._replace(name=str(path))
    if (path / MANIFEST).is_file():
        source = _source_at(path, request.machine.backend)
        if not request.query.accepts(source.version):
            raise KernelError(f"{path} holds version {show(source.version)}, and {wanted} was asked for")
        query = request.query._replace(accepts=lambda version: version == source.version)
        return request._replace(scope=_local_scope(source), query=query, source=source)
    if folders := variant_folders(path):
        return request._replace(folders=tuple(folders))
    files = [path] if path.is_file() else children(path)
    if not files:
        raise KernelError(f"{path} is empty; expected a kernel's source or build")
    if not (wheels := [file for file in files if file.suffix == ".whl"]):
        raise KernelError(f"{path} holds no kernel; expected a {MANIFEST}, variant folders or wheels")
    # A wheel that was built again under the same name must not be served from the cache.
    state = hash_of([(str(wheel), wheel.stat().st_size, wheel.stat().st_mtime_ns) for wheel in wheels])
    return request._replace(scope=f"wheels.{state[:12]}", sources=(str(path),))
