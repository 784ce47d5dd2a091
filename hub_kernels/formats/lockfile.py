"""hub-kernels.lock: the version of each kernel, and the hashes of all that may run as it."""

import os
from pathlib import Path
from typing import NamedTuple

from .documents import FORMAT, check_format, fields_of, read_json, to_json
from .variants import Build
from .versions import Version, parse_release, show


class Pin(NamedTuple):
    version: Version
    builds: dict[str, str]  # a wheel's or variant's name -> its content hash
    sources: dict[str, str]  # backend -> source hash
    repo: str = ""
    commit: str = ""

    def refusal(self, build: Build, *, compiled_here: bool = False) -> str | None:
        """A build whose content hash is not known yet passes, and is checked again once it is."""
        if compiled_here or build.version != self.version:
            return self.source_refusal(build.version, build.variant.backend, build.source_hash)
        if build.content_hash and build.content_hash not in self.builds.values():
            return "its content hash is not in the lock file"
        return None

    def source_refusal(self, version: Version, backend: str, source_hash: str) -> str | None:
        if version != self.version:
            return f"the lock file pins version {show(self.version)}"
        return None if self.sources.get(backend) == source_hash else "its source hash is not in the lock file"


def read_lock(path: Path) -> dict[str, Pin]:
    document = read_json(path)
    check_format(document, path)
    with fields_of(path):
        return {
            name: Pin(
                parse_release(pin["version"]), dict(pin["builds"]), dict(pin["sources"]), pin["repo"], pin["commit"]
            )
            for name, pin in document["kernels"].items()
        }


def write_lock(path: Path, pins: dict[str, Pin]) -> None:
    kernels = {name: pin._asdict() | {"version": show(pin.version)} for name, pin in pins.items()}
    staged = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        staged.write_bytes(to_json({"format": FORMAT, "kernels": kernels}))
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)
