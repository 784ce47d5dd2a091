"""Packs a variant folder as a wheel, and a kernel's source as an archive."""

import json
import os
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from wheel.wheelfile import WheelFile

from ..formats.documents import FORMAT, read_json, to_json
from ..formats.filenames import INSTALL_FOLDER, RECORD_HEADER, distribution, source_name, wheel_version
from ..formats.metadata import METADATA, files_under, read_build, to_record
from ..formats.requirements import requirements
from ..formats.versions import show
from .elf import is_manylinux, symbol_floors
from .manifest import MANIFEST
from .plan import SUPPORTED_BACKENDS
from .source import SOURCE_RECORD, Source


def write_wheel(folder: Path, out: Path) -> Path:
    build = read_build(folder)
    name, version = distribution(build), wheel_version(build)
    tag = f"py3-none-{_platform(folder, build.variant.cpu)}"
    info = f"{name}-{version}.dist-info"
    headers = {
        "Metadata-Version": "2.1",
        "Name": name.replace("_", "-"),
        "Version": version,
        "Summary": f"The {build.name} kernel for hub-kernels, built as {build.variant}",
        "License": read_json(folder / METADATA)["license"],
    }
    files = {
        f"{INSTALL_FOLDER}/{name}/{folder.name}/{file}": (folder / file).read_bytes() for file in files_under(folder)
    }
    # The description holds the build's record, so that a package index can serve it without the wheel.
    needs = b"".join(_headers({"Requires-Dist": requirement}) for requirement in requirements(build))
    record = f"\n{RECORD_HEADER}{json.dumps(to_record(build))}\n".encode()
    files[f"{info}/METADATA"] = _headers(headers) + needs + record
    files[f"{info}/WHEEL"] = _headers(
        {"Wheel-Version": "1.0", "Generator": "hub-kernels", "Root-Is-Purelib": "false", "Tag": tag}
    )
    path = out / f"{name}-{version}-{tag}.whl"
    with _appearing_whole(path) as staged, _FixedDateWheel(staged, "w") as archive:
        _write(archive, files)
    return path


def write_source_archive(source: Source, out: Path) -> Path:
    native = [path for backend in SUPPORTED_BACKENDS for path in source.native_files(backend)]
    layout = source.layout([".", MANIFEST, *native, *source.package_files()])
    home = layout.pop(".")
    files = {name: source.read(path) for path, name in layout.items()}
    files[SOURCE_RECORD] = to_json({"format": FORMAT, "version": show(source.version), "folder": home})
    path = out / source_name(source.name, source.version)
    with _appearing_whole(path) as staged, zipfile.ZipFile(staged, "w") as archive:
        _write(archive, dict(sorted(files.items())))
    return path


class _FixedDateWheel(WheelFile):
    """WheelFile stamps RECORD with the time of day. The same files should always give the same wheel."""

    def writestr(self, name: str | zipfile.ZipInfo, data: bytes | str, compress_type: int | None = None) -> None:
        super().writestr(_member(name) if isinstance(name, str) else name, data, compress_type)


def _platform(folder: Path, cpu: str) -> str:
    if not cpu:
        return "any"
    portable = all(is_manylinux(symbol_floors(library)) for library in folder.glob("*.abi3.so"))
    return f"manylinux_2_28_{cpu}" if portable else f"linux_{cpu}"


def _headers(headers: Mapping[str, str]) -> bytes:
    return "".join(f"{key}: {value}\n" for key, value in headers.items()).encode()


def _member(name: str) -> zipfile.ZipInfo:
    member = zipfile.ZipInfo(name)
    member.compress_type = zipfile.ZIP_DEFLATED
    member.external_attr = 0o100644 << 16
    return member


def _write(archive: zipfile.ZipFile, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        archive.writestr(_member(name), data)


@contextmanager
def _appearing_whole(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as staging:
        yield Path(staging, path.name)
        os.replace(Path(staging, path.name), path)
