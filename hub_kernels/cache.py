"""Verified, atomic storage. Reading takes no lock and writes nothing; an entry appears whole, by one rename."""

import errno
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from . import locks, settings
from .bytecode import write_bytecode
from .errors import KernelError, announce
from .formats.documents import FORMAT, check_format, fields_of, read_json, to_json
from .formats.metadata import METADATA, content_hash, digest_files, hash_file, hash_of, read_build, verify_build

ENTRY = "entry.json"
_ABANDONED_SECONDS = 24 * 3600
_STORAGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


class Provenance(NamedTuple):
    origin: str  # "jit" or "download"
    cuda: str = ""  # torch's CUDA version and
    gpu: str = ""  # the GPU that it was chosen for
    repo: str = ""
    revision: str = ""  # as it was asked for
    commit: str = ""
    trusted_publisher: bool = False


class Entry(NamedTuple):
    """A folder in the cache: one build, or one kernel's source."""

    folder: Path
    kind: str  # "build" or "source"
    payload: Path
    content_hash: str
    provenance: Provenance
    metadata_hash: str = ""  # A build's digest leaves out the file that holds it.

    def verify(self) -> None:
        found = verify_build(self.payload).content_hash if self.kind == "build" else _hash_folder(self.payload)
        if found != self.content_hash or (self.metadata_hash and self.metadata_hash != _hash_metadata(self.payload)):
            raise KernelError("it fails its digest: the cached files have changed")


def root() -> Path:
    return settings.cache_folder() / f"v{FORMAT}"


def objects_folder() -> Path:
    """Object files of earlier builds."""
    return root() / "objects"


def scopes() -> list[str]:
    """A scope holds the entries of one kernel name or one repo."""
    return [folder.name for folder in children(root() / "kernels")]


def entry_folders(scope: str) -> list[Path]:
    return children(root() / "kernels" / scope)


def entries(scope: str, kind: str) -> list[Entry]:
    """Readable entries, the newest first."""
    found = []
    for folder in entry_folders(scope):
        with suppress(KernelError, OSError):
            found.append((folder.stat().st_mtime_ns, read_entry(folder)))
    return [entry for _, entry in sorted(found, reverse=True) if entry.kind == kind]


def read_failure(scope: str = "") -> str | None:
    """Why a scope, or any, can't be read whole. Whatever looks for entries passes over those that it can't read."""
    return read_failure_under(root() / "kernels" / scope)


def read_failure_under(folder: Path) -> str | None:
    errors: list[OSError] = []
    for parent, _, names in os.walk(folder, onerror=errors.append):
        for name in names:
            try:
                os.close(os.open(os.path.join(parent, name), os.O_RDONLY | os.O_NONBLOCK))
            except OSError as error:
                errors.append(error)
    for failure in errors:
        if not isinstance(failure, FileNotFoundError | NotADirectoryError):
            return (
                f"cannot read {failure.filename} ({failure.strerror}). Let this user read the cache, as "
                f"`chmod -R a+rX {settings.cache_folder()}` does, or set HUB_KERNELS_CACHE to another folder."
            )
    return None


def read_entry(folder: Path) -> Entry:
    document = read_json(folder / ENTRY)
    check_format(document, folder / ENTRY)
    with fields_of(folder / ENTRY):
        provenance = Provenance(*(document[field] for field in Provenance._fields))
        hashes = document["content-hash"], document.get("metadata-hash", "")
        return Entry(folder, document["kind"], folder / document["payload"], hashes[0], provenance, hashes[1])


def add(scope: str, kind: str, payload: Path, provenance: Provenance, *, key: object) -> Entry:
    """Move a folder from `workspace()` into the cache. If another process was first, its entry is the result."""
    staged = Path(tempfile.mkdtemp(dir=payload.parent)) / "entry"
    staged.mkdir()
    payload = payload.rename(staged / payload.name)
    digest = verify_build(payload).content_hash if kind == "build" else _hash_folder(payload)
    document = {"format": FORMAT, "kind": kind, "payload": payload.name, "content-hash": digest}
    folder = root() / "kernels" / scope / hash_of([kind, key, provenance])[:20]
    if kind == "build":
        document["metadata-hash"] = _hash_metadata(payload)
        # Loads write nothing, so this is the one chance to spare them the compilation.
        write_bytecode(staged, payload, folder / payload.name)
    (staged / ENTRY).write_bytes(to_json(document | provenance._asdict()))
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        staged.rename(folder)
    except OSError:
        if not is_sound(folder) or _claims(folder) != _claims(staged):
            remove(folder)
            staged.rename(folder)
    return read_entry(folder)


def remove(folder: Path) -> None:
    """Take an entry away in one step, so that no reader sees half of it."""
    with workspace() as trash, suppress(FileNotFoundError):
        folder.rename(trash / "removed")


@contextmanager
def workspace() -> Iterator[Path]:
    """A private folder on the cache's file system, removed afterwards."""
    try:
        (root() / "tmp").mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(dir=root() / "tmp"))
    except OSError as error:
        raise _unwritable(error) from error
    try:
        yield folder
    except OSError as error:
        if error.errno in _STORAGE_ERRORS:
            raise _unwritable(error) from error
        raise
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def workspaces(*, abandoned: bool = False) -> list[Path]:
    """Work in progress, and what killed processes left behind."""
    found = []
    for folder in children(root() / "tmp"):
        with suppress(OSError):
            if not abandoned or time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS:
                found.append(folder)
    return found


@contextmanager
def one_at_a_time(name: str) -> Iterator[None]:
    """Spare other threads and processes the same download or build. Nothing breaks where locks do not work."""
    notice = partial(announce, f"waiting for another process to fetch or build {name}")
    path = root() / "locks" / f"{name}.lock"
    with locks.thread_lock(path), locks.file_lock(path, notice):
        yield


def children(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in sorted(os.listdir(folder))]
    except OSError:
        return []


def is_sound(folder: Path) -> bool:
    try:
        read_entry(folder).verify()
    except (KernelError, OSError):
        return False
    return True


def _claims(folder: Path) -> object:
    """What an entry says of itself, but for hashes: two compilations of one build may differ in their bytes."""
    entry = read_entry(folder)
    build = read_build(entry.payload)._replace(content_hash="") if entry.kind == "build" else None
    return entry.kind, entry.provenance, build


def _hash_metadata(folder: Path) -> str:
    return hash_file(folder / METADATA).hex()


def _hash_folder(folder: Path) -> str:
    return content_hash(digest_files(folder))


def _unwritable(error: OSError) -> KernelError:
    return KernelError(
        f"cannot write to the cache at {settings.cache_folder()} ({error.strerror}). "
        "Set HUB_KERNELS_CACHE to a writable folder with free space."
    )
