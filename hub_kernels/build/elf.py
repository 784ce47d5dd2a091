"""Reads the symbol versions that a shared library needs from the system."""

import re
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerNeedSection

from ..errors import KernelError
from ..formats.versions import Version, parse_version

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
    try:
        with library.open("rb") as file:
            sections = [one for one in ELFFile(file).iter_sections() if isinstance(one, GNUVerNeedSection)]
            return [version.name for one in sections for _, versions in one.iter_versions() for version in versions]
    except ELFError as error:
        raise KernelError(f"expected {library} to be an ELF library: {error}") from error
