"""Opens wheels and source archives, which may come from anywhere."""

import shutil
import stat
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import KernelError
from .documents import MAX_DOCUMENT_BYTES, parse_json
from .filenames import INSTALL_FOLDER
from .metadata import METADATA, from_metadata, is_bytecode
from .variants import Build

MAX_DOWNLOAD_BYTES = 2 << 30
MAX_UNPACKED_BYTES = 4 << 30
MAX_FILES = 20_000


def unpack(path: Path, folder: Path) -> Path:
    """Unpack into `folder`. Bytecode is left out, since digests do not cover it."""
    with _open(path) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        check_size(path.name, len(members), sum(member.file_size for member in members))
        for member in members:
            check_relative(member.filename, path.name)
            if stat.S_ISLNK(member.external_attr >> 16):
                raise KernelError(f"{path.name} holds the link {member.filename!r}; expected plain files")
        for member in members:
            if not is_bytecode(member.filename):
                (folder / member.filename).parent.mkdir(parents=True, exist_ok=True)
                with archive.open(member) as packed, (folder / member.filename).open("wb") as file:
                    shutil.copyfileobj(packed, file)
    return folder


def unpack_wheel(path: Path, folder: Path) -> Path:
    """Returns the variant folder."""
    with _open(path) as archive:
        metadata = _metadata_member(archive, path)
    return (unpack(path, folder) / metadata.filename).parent


def read_wheel(path: Path) -> Build:
    with _open(path) as archive:
        member = _metadata_member(archive, path)
        return from_metadata(parse_json(archive.read(member), path.name), member.filename.split("/")[2], path.name)


def read_core_metadata(path: Path) -> bytes:
    """The METADATA file of a wheel's .dist-info."""
    with _open(path) as archive:
        for member in archive.infolist():
            if member.filename.endswith(".dist-info/METADATA") and member.file_size <= MAX_DOCUMENT_BYTES:
                return archive.read(member)
    raise KernelError(f"{path.name} has no .dist-info/METADATA")


def check_relative(name: str, where: str) -> None:
    if name.startswith("/") or "\\" in name or "\0" in name or ".." in name.split("/"):
        raise KernelError(f"{where} holds the path {name!r}, which leaves its folder")


def check_size(what: str, files: int, unpacked_bytes: int) -> None:
    if files > MAX_FILES or unpacked_bytes > MAX_UNPACKED_BYTES:
        raise KernelError(
            f"{what} holds {files:,} files of {unpacked_bytes:,} bytes; "
            f"the limits are {MAX_FILES:,} files and {MAX_UNPACKED_BYTES >> 30} GiB"
        )


def check_download_size(what: str, size: int) -> None:
    if size > MAX_DOWNLOAD_BYTES:
        raise KernelError(f"{what} has {size:,} bytes; the limit is {MAX_DOWNLOAD_BYTES >> 30} GiB")


def _metadata_member(archive: zipfile.ZipFile, path: Path) -> zipfile.ZipInfo:
    for member in archive.infolist():
        parts = member.filename.split("/")
        if parts[0] == INSTALL_FOLDER and parts[3:] == [METADATA] and member.file_size <= MAX_DOCUMENT_BYTES:
            return member
    raise KernelError(f"{path.name} is not a kernel wheel: it has no {INSTALL_FOLDER}/*/*/{METADATA}")


@contextmanager
def _open(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except KernelError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
        raise KernelError(f"{path.name} is damaged or not a zip archive: {error}") from error
