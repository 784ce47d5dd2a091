"""Data that is never held in memory: it is read once to be checked, and once more to be prepared on the disk."""

import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from datasets import Dataset, Features, List, Value
from datasets.fingerprint import Hasher
from files import stop
from sources import Row, Rows

INTEGERS, FLOATS, STRING = List(Value("int32")), List(Value("float32")), Value("string")


class Records:
    """Checked rows, in a form that does not depend on their file's format.

    Args:
        name: of their source.
        read: starts a pass over them.
        see: is shown each of them in the first pass, which is made at once.
    """

    def __init__(self, name: str, read: Callable[[], Rows], see: Callable[[str, Row], None] | None = None) -> None:
        self.name, self.read, self.count = name, read, 0
        digest = hashlib.sha256()
        for place, record in read():
            try:
                digest.update(json.dumps(record, ensure_ascii=False, default=str).encode())
            except UnicodeEncodeError:
                stop(place, r"expected whole characters, got half of a surrogate pair such as \ud800; remove it")
            if see:
                see(place, record)
            self.count += 1
        if not self.count:
            stop(name, "expected some rows, got none; give another file")
        self.digest = digest.hexdigest()

    def prepared(self, prepare: Callable[..., Iterator[Row]], columns: dict[str, Any], **settings: Any) -> Dataset:
        """The rows of `prepare(rows, **settings)`, mapped from a file in the cache of `datasets`.

        The file is used again while the records, the settings and these scripts are the same. One rank writes it, and
        the others wait.
        """

        def generate() -> Iterator[Row]:
            row = None
            for row in prepare(self.read(), **settings):
                yield row
            if row is None:
                stop(self.name, "expected some tokens to learn, got none; give other data")

        scripts = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
        key = Hasher.hash([self.digest, prepare.__name__, list(columns), settings, scripts])
        return Dataset.from_generator(generate, Features(columns), fingerprint=key, writer_batch_size=128)
