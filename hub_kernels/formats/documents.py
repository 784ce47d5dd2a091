"""The one place where TOML and JSON are read and written."""

import io
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import KernelError

MAX_DOCUMENT_BYTES = 16 << 20
FORMAT = 1  # The version of every format of ours. docs/formats.md describes them.

Document = dict[str, Any]


class TooLarge(KernelError):
    """A document is over the limit."""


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
        check_document_size(path, path.stat().st_size)
        return path.read_bytes()
    except OSError as error:
        raise KernelError(f"cannot read {path}: {error.strerror}") from error


def join_document(chunks: Iterable[bytes], where: object) -> bytes:
    data = bytearray()
    for chunk in chunks:
        data += chunk
        check_document_size(where, len(data))
    return bytes(data)


def check_document_size(where: object, size: int) -> None:
    if size > MAX_DOCUMENT_BYTES:
        raise TooLarge(f"{where} is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB")


def to_text(data: bytes, errors: str = "strict") -> str:
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()


def _parse(data: bytes, loads: Callable[[str], Any], where: object) -> Document:
    try:
        document = loads(to_text(data))
    except UnicodeDecodeError as error:
        raise KernelError(f"{where} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise KernelError(f"cannot parse {where}: {error}") from error
    if not isinstance(document, dict):
        raise KernelError(f"{where}: expected an object, got {type(document).__name__}")
    return document
