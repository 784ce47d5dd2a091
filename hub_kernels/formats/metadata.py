"""A variant folder's metadata.json, and the digest of its files."""

import base64
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..errors import KernelError
from .archs import Arch, parse_arch
from .documents import FORMAT, Document, check_format, fields_of, read_json
from .variants import Build, Variant, parse_variant
from .versions import parse_release, parse_version, show

METADATA = "metadata.json"
OUR_KEY = "hub-kernels"
_UNDIGESTED = (METADATA, "metadata.json.sigstore")


def to_record(build: Build) -> Document:
    """A build as metadata.json, a repo's index and a wheel's METADATA all store it."""
    return {
        "format": FORMAT,
        "name": build.name,
        "version": show(build.version),
        "variant": str(build.variant),
        "archs": [str(arch) for arch in build.archs],
        "glibc": show(build.glibc) if build.glibc else None,
        "id": build.id,
        "source-hash": build.source_hash,
        "content-hash": build.content_hash,
        "python-depends": list(build.python_depends),
    }


def from_record(record: Document, where: object) -> Build:
    with fields_of(where):
        check_format(record, where)
        return Build(
            name=_plain(record["name"]),
            version=parse_release(record["version"]),
            variant=_variant(record["variant"]),
            archs=tuple(map(parse_arch, record["archs"])),
            glibc=parse_version(record["glibc"]) if record["glibc"] else None,
            id=_plain(record["id"]),
            source_hash=str(record["source-hash"]),
            content_hash=str(record["content-hash"]),
            python_depends=tuple(map(str, record["python-depends"])),
        )


def from_metadata(metadata: Document, folder_name: str, where: object) -> Build:
    """Reads our builds and those of Hugging Face's builder, whose variant only the folder's name gives."""
    if OUR_KEY in metadata:
        return from_record(metadata[OUR_KEY], where)
    with fields_of(where):
        return Build(
            name=_plain(metadata["name"]),
            version=(int(metadata["version"]), 0, 0),
            variant=_variant(folder_name),
            archs=_cuda_archs(metadata["backend"].get("archs") or ()),
            id=_plain(metadata["id"]),
            content_hash=content_hash(metadata["digest"]["files"]) if metadata.get("digest") else "",
            python_depends=tuple(map(str, metadata.get("python-depends", ()))),
            kernel_depends=tuple(str(entry["repo-id"]) for entry in metadata.get("kernel-depends", ())),
            kernels_minver=parse_version(metadata.get("kernels-minver") or "0"),
        )


def read_build(folder: Path) -> Build:
    return from_metadata(read_json(folder / METADATA), folder.name, folder / METADATA)


def verify_build(folder: Path) -> Build:
    """Check a variant folder against its own digest. The result's content hash is that of the files on disk."""
    metadata = read_json(folder / METADATA)
    build = from_metadata(metadata, folder.name, folder / METADATA)
    if not metadata.get("digest") and OUR_KEY not in metadata:
        return build._replace(content_hash=content_hash(digest_files(folder)))
    with fields_of(folder / METADATA):
        algorithm, expected = metadata["digest"]["algorithm"], dict(metadata["digest"]["files"])
    if algorithm not in ("sha256", "sha512"):
        raise KernelError(f"expected a sha256 or sha512 digest, got {algorithm!r}")
    found = digest_files(folder, algorithm)
    for name in sorted(expected.keys() | found.keys()):
        if expected.get(name) != found.get(name):
            fault = "is missing" if name not in found else "was added" if name not in expected else "has changed"
            raise KernelError(f"it fails its digest: {name} {fault}")
    return build._replace(content_hash=content_hash(found))


def digest_files(folder: Path, algorithm: str = "sha256") -> dict[str, str]:
    return {
        name: base64.b64encode(hash_file(f"{folder}/{name}", algorithm)).decode()
        for name in files_under(folder)
        if name not in _UNDIGESTED
    }


def content_hash(digests: Mapping[str, str]) -> str:
    """One hash for a build's files, the same in a wheel, in the cache and once installed."""
    return hash_of(dict(digests))


def hash_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_file(path: Path | str, algorithm: str = "sha256") -> bytes:
    digest = hashlib.new(algorithm)  # `file_digest` clears a large buffer for each file, and most are small.
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(1 << 16):
            digest.update(chunk)
    return digest.digest()


def read_bytes(path: str) -> bytes:
    """As `Path.read_bytes`, without its parsing and buffer. A warm load reads a hundred small files."""
    with open(path, "rb", buffering=0) as file:
        return file.read()


def is_bytecode(name: str) -> bool:
    return name.endswith(".pyc") or "__pycache__" in name.split("/")


def files_under(folder: Path) -> Iterator[str]:
    """Relative paths in a fixed order, without bytecode."""
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders.sort()
        inside = os.path.join(parent, "")[len(os.path.join(folder, "")) :]
        yield from (inside + file for file in sorted(files) if not is_bytecode(inside + file))


def _plain(name: str) -> str:
    """Names and ids become paths and module names."""
    if not re.fullmatch(r"[\w-]{1,128}", name, re.ASCII):
        raise ValueError(f"expected letters, digits, dashes and underscores, got {name!r}")
    return name


def _variant(name: str) -> Variant:
    if variant := parse_variant(name):
        return variant
    raise KernelError(f"{name!r} is not a torch variant (tvm-ffi, MLX and SDK builds are not supported)")


def _cuda_archs(names: tuple[str, ...]) -> tuple[Arch, ...]:
    return tuple(parse_arch(name) for name in names if re.fullmatch(r"\d\d?\.\d[af]?(\+PTX)?", name))
