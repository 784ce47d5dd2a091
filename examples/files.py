"""Opens a text file, compressed or not, and says where it is at fault."""

import io
import lzma
import re
import sys
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import fsspec

MOST_CHARACTERS = 2**28  # in one line, or in a JSON file that is one list
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zip": "zip"}
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def suffix_of(name: str) -> str:
    """The ending that tells the format: ".csv" for "rows.CSV.gz"."""
    path = Path(name.lower())
    return Path(path.stem).suffix if path.suffix in _COMPRESSIONS else path.suffix


def pieces(name: str, size: int) -> Iterator[str]:
    """The text, `size` characters at a time."""
    return _read(name, lambda file: file.read(size))


def lines(name: str) -> Iterator[str]:
    for number, line in enumerate(_read(name, lambda file: file.readline(MOST_CHARACTERS + 1)), 1):
        if len(line) > MOST_CHARACTERS:
            stop(f"{name}, line {number}", f"expected at most {MOST_CHARACTERS} characters; write one row a line")
        yield line


def stop(place: str, message: object) -> NoReturn:
    sys.exit(f"{place}: {message}")


def short(value: Any) -> str:
    """A value as a message shows it."""
    text = repr(value.strip() if isinstance(value, str) else value)
    return text if len(text) <= 100 else f"{text[:100]}..."


def _read(name: str, take: Any) -> Iterator[str]:
    compression, number = _COMPRESSIONS.get(Path(name).suffix.lower()), 1
    try:
        with open(name, "rb") as raw:
            if compression == "zip" and len(members := zipfile.ZipFile(raw).namelist()) != 1:
                stop(name, f"expected one file in the archive, got {short(members)}; unpack it, and give one of them")
            if compression not in fsspec.compression.compr:
                stop(name, "reading this compression needs a package; run `pip install backports.zstd`")
            raw.seek(0)
            binary = fsspec.compression.compr[compression](raw, mode="r")
            with io.TextIOWrapper(binary, encoding="utf-8-sig", errors="surrogateescape") as file:
                while text := take(file):
                    if fault := _NOT_TEXT.search(text):
                        number += text.count("\n", 0, fault.start())
                        advice = "save the file as UTF-8 text, JSON Lines or CSV"
                        stop(f"{name}, line {number}", f"expected text in UTF-8, got other bytes; {advice}")
                    number += text.count("\n")
                    yield text
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        stop(name, f"expected a data file, but it can't be read ({error})")
