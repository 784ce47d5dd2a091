"""The one place where TOML and JSON are read and written."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import KernelError

MAX_DOCUMENT_BYTES = 16 << 20
FORMAT = 1  # The version of every format of ours. docs/formats.md describes them.

Document = dict[str, Any]


def read_toml(path: Path) -> Document:
    import tomllib

    return _parse(read_document(path), tomllib.loads, path)


def read_json(path: Path) -> Document:
    return parse_json(read_document(path), path)


def parse_json(data: bytes, where: object) -> Document:
    return _parse(data, json.loads, where)


def to_json(document: Document) -> bytes:
    return (json.dumps(document, indent=2, sort_keys=True) + "\n").encode()


def check_format(document: Document, where: object) -> None:
    stated = document.get("format")
    if type(stated) is not int or stated != FORMAT:
        cure = "Upgrade hub-kernels" if type(stated) is int and stated > FORMAT else "The file is damaged or not ours"
        raise KernelError(f"{where}: expected format {FORMAT}, got {stated!r}. {cure}.")


@contextmanager
def fields_of(where: object) -> Iterator[None]:
    """Turn a missing or mistyped field into an error that names its document."""
    try:
        yield
    except KeyError as error:
        raise KernelError(f"{where} lacks the field {error}") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise KernelError(f"{where} has a malformed field: {error}") from error


def read_document(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_DOCUMENT_BYTES:
            raise KernelError(f"{path} is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise KernelError(f"cannot read {path}: {error.strerror}") from error


def _parse(data: bytes, loads: Callable[[str], Any], where: object) -> Document:
    encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    try:
        document = loads(data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeDecodeError as error:
        raise KernelError(f"{where} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise KernelError(f"cannot parse {where}: {error}") from error
    if not isinstance(document, dict):
        raise KernelError(f"{where}: expected an object, got {type(document).__name__}")
    return document
