"""Reads the symbol versions that a shared library needs from the system."""

import re
import struct
from pathlib import Path

from ..errors import KernelError
from ..formats.versions import Version, parse_version

_VERSION_NEEDS = 0x6FFFFFFE  # SHT_GNU_verneed
_MANYLINUX_2_28 = {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)}


def symbol_floors(library: Path) -> dict[str, Version]:
    """The newest version needed of each family, as in {"GLIBC": (2, 34), "GLIBCXX": (3, 4, 29)}."""
    floors: dict[str, Version] = {}
    for name in _needed_versions(library):
        # Packed relocations have a marker in place of a number.
        if match := re.fullmatch(r"([A-Z]+)_([\d.]+)", "GLIBC_2.36" if name == "GLIBC_ABI_DT_RELR" else name):
            floors[match[1]] = max(floors.get(match[1], ()), parse_version(match[2]))
    return floors


def is_manylinux(floors: dict[str, Version]) -> bool:
    return all(floors.get(family, ()) <= newest for family, newest in _MANYLINUX_2_28.items())


def _needed_versions(library: Path) -> list[str]:
    data = library.read_bytes()
    if not data.startswith(b"\x7fELF\x02\x01"):
        raise KernelError(f"expected {library} to be a 64-bit little-endian ELF library")
    table, size, count = struct.unpack_from("<Q10xHH", data, 0x28)
    sections = [struct.unpack_from("<4xI16xQ8xII", data, table + index * size) for index in range(count)]
    names = []
    for kind, need, link, needs in sections:
        for _ in range(needs if kind == _VERSION_NEEDS else 0):
            versions, first, next_need = struct.unpack_from("<2xH4xII", data, need)
            version = need + first
            for _ in range(versions):
                name, next_version = struct.unpack_from("<8xII", data, version)
                start = sections[link][1] + name
                names.append(data[start : data.index(0, start)].decode())
                version += next_version
            need += next_need
    return names
