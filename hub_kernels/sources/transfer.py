"""What Hub repos and package indexes share: a bound on every wait, and the check of a download.

Neither client bounds the time of a whole request, and most calls of `HfApi` have no timeout and no second attempt.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import Any, TypeVar

from huggingface_hub.utils import parse_ratelimit_headers
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from ..errors import KernelError, announce
from ..formats.metadata import hash_file
from ..locks import waiting

PATIENCE_SECONDS = 30
LONGEST_PAUSE_SECONDS = 330  # The Hub counts requests in windows of five minutes.
SLOWEST_BYTES_A_SECOND = 16 << 10
_PAUSES_SECONDS = (0.5, 1.0, 2.0, 4.0)
_BUSY = (429, 500, 502, 503, 504)

Result = TypeVar("Result")


class Deadline:
    """When a request is given up. Each attempt starts it again."""

    def __init__(self, more_seconds: float = 0) -> None:
        self._seconds = PATIENCE_SECONDS + more_seconds
        self._end = 0.0

    def fed_by(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Bytes buy time, but a fast start buys none for later."""
        for chunk in chunks:
            if (now := time.monotonic()) > self._end:
                raise _too_slow()  # which ends a thread that was given up
            self._end = min(self._end + len(chunk) / SLOWEST_BYTES_A_SECOND, now + self._seconds)
            yield chunk

    def run(self, call: Callable[[], Result]) -> Result:
        """In a thread, since a read from a socket can't be interrupted. One that is given up keeps no process alive."""
        future: Future[Result] = Future()

        def work() -> None:
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)

        self._end = time.monotonic() + self._seconds
        thread = Thread(target=work, name="hub-kernels request", daemon=True)
        thread.start()
        while not future.done():
            if (left := self._end - time.monotonic()) <= 0:
                raise _too_slow()
            thread.join(left)
        return future.result()


def patiently(call: Callable[[], Result], deadline: Deadline | None = None) -> Result:
    """Try again while the server is busy, after the time that it names. A server that is down fails at once."""
    deadline = deadline or Deadline()
    with waiting():
        for pause in _PAUSES_SECONDS:
            try:
                return deadline.run(call)
            except Exception as error:
                if status_of(error) not in _BUSY:
                    raise
                asked = _asked_pause(response_of(error).headers)
            if asked > LONGEST_PAUSE_SECONDS:
                raise KernelError(
                    f"the server asks for a pause of {asked:.0f} s, and the limit is {LONGEST_PAUSE_SECONDS} s. "
                    "Try again later."
                )
            if asked:
                announce(f"waiting {asked:.0f} s, as a busy server asks")
            time.sleep(asked + pause)
        return deadline.run(call)


def response_of(error: BaseException | None) -> Any:
    """The HTTP response behind an error. The Hub's client words some refusals as a bad connection."""
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return getattr(error, "response", None)


def status_of(error: BaseException) -> int | None:
    return getattr(response_of(error), "status_code", None)


def check_download(path: Path, sha256: str) -> Path:
    if (found := hash_file(path).hex()) != sha256.lower():
        raise KernelError(f"expected the SHA-256 {sha256}, got {found}: the download was cut off or the file changed")
    return path


def _asked_pause(headers: Any) -> float:
    if (limit := parse_ratelimit_headers(headers)) and limit.remaining == 0:
        return limit.reset_in_seconds
    with suppress(InvalidHeader):
        return Retry().parse_retry_after(headers.get("Retry-After", "0"))
    return 0


def _too_slow() -> KernelError:
    return KernelError(
        f"expected an answer within {PATIENCE_SECONDS} s and then {SLOWEST_BYTES_A_SECOND >> 10} KiB a second, "
        "and the server is slower. Try again, or copy the wheels to a folder and use that as the source."
    )
