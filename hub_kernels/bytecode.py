"""A package's Python files, and bytecode for them that is sealed by a hash.

Python's own bytecode files have no checksum and lie outside a build's digest, so they are never read.
"""

import hashlib
import marshal
import os
import sys
from contextlib import suppress
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from types import CodeType

from .formats.metadata import files_under, read_bytes

_SEAL_BYTES = 32
Compiled = dict[bytes, CodeType]  # by the SHA-256 of the source


def read_sources(folder: Path) -> dict[str, bytes]:
    """Every Python file under a folder, by its path."""
    paths = (os.path.join(folder, name) for name in files_under(folder) if name.endswith(".py"))
    return {path: read_bytes(path) for path in paths}


def write_bytecode(entry: Path, package: Path, home: Path) -> None:
    """Compile a package, which will be moved to `home`, into a file in the folder `entry`."""
    compiled: Compiled = {}
    for path, source in read_sources(package).items():
        with suppress(SyntaxError, ValueError):  # It is reported if the file is ever imported.
            compiled[hashlib.sha256(source).digest()] = code_of(source, str(home / Path(path).relative_to(package)), {})
    data = marshal.dumps(compiled)
    _file(entry).write_bytes(_seal(data) + data)


def read_bytecode(entry: Path) -> Compiled:
    """Empty if it is absent, damaged or for another interpreter. The sources are then compiled."""
    with suppress(OSError):
        sealed = _file(entry).read_bytes()
        if sealed[:_SEAL_BYTES] == _seal(data := sealed[_SEAL_BYTES:]):
            return marshal.loads(data)
    return {}


def code_of(source: bytes, path: str, compiled: Compiled) -> CodeType:
    if code := compiled.get(hashlib.sha256(source).digest()):
        return code if code.co_filename == path else _moved(code, path)
    return compile(source, path, "exec", dont_inherit=True)


def _moved(code: CodeType, path: str) -> CodeType:
    constants = tuple(_moved(one, path) if isinstance(one, CodeType) else one for one in code.co_consts)
    return code.replace(co_filename=path, co_consts=constants)


def _file(entry: Path) -> Path:
    return entry / f"bytecode.{sys.implementation.cache_tag}"


def _seal(data: bytes) -> bytes:
    return hashlib.sha256(MAGIC_NUMBER + bytes([sys.flags.optimize]) + data).digest()
