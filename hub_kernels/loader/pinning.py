"""Works out a kernel's entry in the lock file."""

from .. import cache
from ..build.plan import SUPPORTED_BACKENDS
from ..errors import KernelError, announce
from ..formats.lockfile import Pin
from ..formats.metadata import verify_build
from ..sources.folder import installed_builds
from ..sources.shelf import BadMetadata, NoSuchVersion, Shelf, without_secrets
from .acquire import Acquirer
from .request import Request


def make_pin(request: Request) -> Pin:
    """The newest wanted version, with the hashes of all its builds: for every machine, not just this one."""
    if request.stands_for:
        cure = f"Lock {request.name} instead." if request.by_name else "A path can't be locked."
        raise KernelError(f"cannot lock {request.stands_for}: {request.name} stands for it. {cure}")
    request = request._replace(query=request.query._replace(machine=None))
    acquirer = Acquirer(request)
    for source in request.sources:
        try:
            acquirer.open(source)
        except NoSuchVersion:
            continue  # It holds another kernel.
        except KernelError as error:  # A lock that lacks a source's builds would refuse them later.
            raise KernelError(f"cannot lock {request.name}: {without_secrets(source)}: {error}") from None
    folders = installed_builds(request.name) if request.by_name else []
    installed = {folder.parent.name: verify_build(folder) for folder in folders}
    installed = {label: build for label, build in installed.items() if build.name == request.name}
    versions = [version for shelf in acquirer.shelves for version in shelf.versions()]
    versions += [build.version for build in installed.values()] + ([request.source.version] if request.source else [])
    version = max(filter(request.query.accepts, versions), default=None)
    if version is None:
        raise KernelError(f"cannot lock {request.name}: no source has such a version of it")

    shelves = [shelf for shelf in acquirer.shelves if version in shelf.versions()]
    builds = {
        f"installed {label}": build.content_hash for label, build in installed.items() if build.version == version
    }
    for shelf in reversed(shelves):
        for name in (name for name, build in shelf.builds.items() if build.version == version):
            try:
                builds[name] = _content_hash(shelf, name)
            except BadMetadata as error:
                announce(f"the lock leaves out {name}, which can't be loaded: {error}")
    on_hub = next((shelf for shelf in shelves if shelf.repo), None)
    pin = Pin(version, builds, {}, *((on_hub.repo, on_hub.commit) if on_hub else ()))

    acquirer.request = request._replace(
        query=request.query._replace(accepts=version.__eq__),
        source=request.source if request.source and request.source.version == version else None,
    )
    if acquirer.has_source():
        kernel, _ = acquirer.source("universal")
        backends = [backend for backend in SUPPORTED_BACKENDS if backend in kernel.manifest.backends]
        pin.sources.update({backend: kernel.hash(backend) for backend in (*backends, "universal")})
    if not (pin.builds or pin.sources):
        raise KernelError(f"cannot lock {request.name}: none of its builds can be loaded")
    return pin


def _content_hash(shelf: Shelf, filename: str) -> str:
    if stated := shelf.describe(filename).content_hash:
        return stated
    with cache.workspace() as workspace:
        return verify_build(shelf.fetch_build(filename, workspace)).content_hash
