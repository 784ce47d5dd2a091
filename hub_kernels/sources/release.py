"""A folder of wheels, checked and unpacked for publishing."""

from pathlib import Path
from typing import NamedTuple

from ..build.folder import build_folder
from ..build.plan import plan_reference
from ..build.source import Source, read_unpacked_source, runs_without_library
from ..errors import KernelError
from ..formats.documents import Document
from ..formats.filenames import distribution, parse_source_name, parse_wheel_name, wheel_version
from ..formats.metadata import hash_file, to_record, verify_build
from ..formats.variants import Build
from ..formats.versions import Version, show
from .folder import FolderShelf
from .shelf import ANY_KERNEL
from .static_index import release_files


class Release(NamedTuple):
    name: str
    major: int
    folder: Path
    files: dict[str, Document]  # as in a repo's index
    unpacked: dict[str, Path]  # the variant folder that each file gives: a source archive gives the reference
    sources: dict[Version, Source]


def read_release(folder: Path, workspace: Path, kernel: str | None = None) -> Release:
    kernels = {filename: _kernel_of(filename) for filename in release_files(folder)}
    chosen = {filename: held for filename, held in kernels.items() if kernel in (None, held[0])}
    if len(set(chosen.values())) != 1:
        held = ", ".join(f"{name} {major}" for name, major in sorted(set(kernels.values())))
        raise KernelError(f"expected one major version of one kernel, and {folder} holds {held}. Choose with --kernel.")
    release = Release(*next(iter(chosen.values())), folder, {}, {}, {})
    shelf = FolderShelf(folder, ANY_KERNEL)
    # Source archives come first, so that the wheels can be checked against them.
    for filename in sorted(chosen, key=lambda name: name in shelf.builds):
        path, scratch = folder / filename, workspace / filename
        release.files[filename] = {"sha256": hash_file(path).hex(), "size": path.stat().st_size}
        if filename in shelf.archives:
            source = read_unpacked_source(shelf.fetch_source(filename, scratch))
            release.sources[source.version] = source
            if runs_without_library(source.folder / source.package):
                release.unpacked[filename] = build_folder(plan_reference(source), scratch)
        else:
            release.unpacked[filename] = shelf.fetch_build(filename, scratch)
            release.files[filename]["build"] = to_record(_checked_wheel(release, filename))
    return release


def _kernel_of(filename: str) -> tuple[str, int]:
    named = parse_wheel_name(filename) or parse_source_name(filename)
    assert named is not None
    return named[0], named[1][0]


def _checked_wheel(release: Release, filename: str) -> Build:
    try:
        build = verify_build(release.unpacked[filename])
    except KernelError as error:
        raise KernelError(f"{filename}: {error}") from None
    if not filename.startswith(f"{distribution(build)}-{wheel_version(build)}-"):
        raise KernelError(f"{filename} was renamed: it holds {distribution(build)} {wheel_version(build)}")
    source = release.sources.get(build.version)
    if source and source.hash(build.variant.backend) != build.source_hash:
        raise KernelError(
            f"{filename} is not from the source archive of {show(build.version)} beside it. Build it again."
        )
    return build
