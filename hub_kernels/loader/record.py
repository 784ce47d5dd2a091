"""What `loaded` tells of a build."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class LoadedKernel:
    name: str
    version: str
    variant: str
    path: Path
    origin: str  # "installed", "cache", "download", "jit" or "reference"
    fallbacks: tuple[tuple[str, str], ...]  # (op, reason), for calls that a native build handed to its reference
