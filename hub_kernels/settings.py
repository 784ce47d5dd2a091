"""Environment variables, and `[tool.hub-kernels]` in the project's pyproject.toml."""

import os
from pathlib import Path

from .errors import KernelError
from .formats.documents import fields_of, read_document, read_toml

LOCK_NAME = "hub-kernels.lock"
_SWITCH_VALUES = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def jit() -> bool:
    return _switch("HUB_KERNELS_JIT", default=True)


def disabled() -> bool:
    return _switch("HUB_KERNELS_DISABLE", default=False)


def strict() -> bool:
    return _switch("HUB_KERNELS_STRICT", default=False)


def offline() -> bool:
    return _SWITCH_VALUES.get(os.environ.get("HF_HUB_OFFLINE", "").lower(), False)


def cache_folder() -> Path:
    shared = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("HUB_KERNELS_CACHE") or f"{shared}/hub-kernels")).absolute()


def sources() -> tuple[str, ...]:
    """The configured sources, in order. The variable, even when empty, replaces the project's list."""
    if (listed := os.environ.get("HUB_KERNELS_SOURCES")) is not None:
        return tuple(entry.strip() for entry in listed.split(",") if entry.strip())
    project = project_file("pyproject.toml")
    if project is None or b"hub-kernels" not in read_document(project).replace(b"\0", b""):
        return ()
    with fields_of(project):
        table = read_toml(project).get("tool", {}).get("hub-kernels", {})
    entries = table.get("sources", []) if isinstance(table, dict) and set(table) <= {"sources"} else None
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        raise KernelError(f'{project}: expected [tool.hub-kernels] to hold only sources = ["..."], got {table!r}')
    return tuple(entry if "://" in entry else str(project.parent / os.path.expanduser(entry)) for entry in entries)


def lock_file() -> Path | None:
    if (named := os.environ.get("HUB_KERNELS_LOCK")) is not None:
        return Path(named).expanduser() if named else None
    return project_file(LOCK_NAME)


def project_file(name: str) -> Path | None:
    """The nearest file of this name in the working folder or above it."""
    try:
        start = Path.cwd()
    except OSError:
        return None
    for folder in (start, *start.parents):
        path = folder / name
        if os.path.isfile(path) and not _planted(path):
            return path
    return None


def _planted(path: Path) -> bool:
    """These files say which code may run, so another user's file in a folder like /tmp does not count."""
    return bool(path.parent.stat().st_mode & 0o1000) and path.lstat().st_uid not in (0, os.getuid())


def _switch(name: str, *, default: bool) -> bool:
    value = os.environ.get(name, "").strip().lower()
    if value and value not in _SWITCH_VALUES:
        raise KernelError(f"expected {name} to be 0 or 1, got {os.environ[name]!r}")
    return _SWITCH_VALUES.get(value, default)
