"""What Hub repos and package indexes share: bounded retries, and the check of a download."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ..errors import KernelError
from ..formats.metadata import hash_file
from ..locks import waiting

TIMEOUT_SECONDS = 30
_PAUSES_SECONDS = (0.5, 1.0, 2.0, 4.0)
_BUSY = (429, 500, 502, 503, 504)

Result = TypeVar("Result")


def retrying(call: Callable[[], Result]) -> Result:
    """Try again while the server says that it is busy. A server that is down fails at once."""
    with waiting():
        for pause in _PAUSES_SECONDS:
            try:
                return call()
            except Exception as error:
                if status_of(error) not in _BUSY:
                    raise
            time.sleep(pause)
        return call()


def status_of(error: BaseException) -> int | None:
    """The HTTP status in an error of huggingface_hub or urllib."""
    return getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "code", None)


def check_download(path: Path, sha256: str) -> Path:
    if (found := hash_file(path).hex()) != sha256.lower():
        raise KernelError(f"expected the SHA-256 {sha256}, got {found}: the download was cut off or the file changed")
    return path
