"""Environment variables, and `[tool.hub-kernels]` in the project's pyproject.toml."""

import os
import re
from pathlib import Path

from .errors import KernelError
from .formats.documents import Document, fields_of, read_document, read_toml, to_text

LOCK_NAME = "hub-kernels.lock"
_OUR_NAME = r"(?i)hub[-_]?kernels"
_HUB_ID = r"\w[\w.-]*/\w[\w.-]*(@\S+)?"
_SWITCH_VALUES = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def jit() -> bool:
    return _switch("HUB_KERNELS_JIT", default=True)


def disabled() -> bool:
    return _switch("HUB_KERNELS_DISABLE", default=False)


def strict() -> bool:
    return _switch("HUB_KERNELS_STRICT", default=False)


def offline() -> bool:
    """As huggingface_hub decides it."""
    value = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE", "")
    return _SWITCH_VALUES.get(value.lower(), False)


def cache_folder() -> Path:
    shared = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("HUB_KERNELS_CACHE") or f"{shared}/hub-kernels")).absolute()


def sources() -> tuple[str, ...]:
    """The configured sources, in order. The variable, even when empty, replaces the project's list."""
    if (listed := os.environ.get("HUB_KERNELS_SOURCES")) is not None:
        return tuple(entry.strip() for entry in listed.split(",") if entry.strip())
    folder, table = _project_table()
    entries = table.get("sources", ())
    return tuple(entry if "://" in entry else str(folder / os.path.expanduser(entry)) for entry in entries)


def stand_ins() -> dict[str, Path | str]:
    """The path or the kernel's name that stands for each Hub id. The variable, even when empty, replaces the table."""
    if (listed := os.environ.get("HUB_KERNELS_STAND_INS")) is None:
        folder, table = _project_table()
        where, pairs = str(folder / "pyproject.toml"), table.get("stand-ins", {}).items()
    else:
        folder, where = Path(), "HUB_KERNELS_STAND_INS"
        pairs = [map(str.strip, entry.partition("=")[::2]) for entry in listed.split(",") if entry.strip()]
    found: dict[str, Path | str] = {}
    for repo, kernel in pairs:
        if not (re.fullmatch(_HUB_ID, repo) and isinstance(kernel, str) and kernel and "://" not in kernel):
            raise KernelError(
                f'{where}: expected a Hub id with a path or a kernel\'s name, as in "org/relu" = "../relu", '
                f"got {repo!r} = {kernel!r}"
            )
        is_path = "/" in kernel or kernel.startswith((".", "~"))
        found[repo] = folder / os.path.expanduser(kernel) if is_path else kernel
    return found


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


def _project_table() -> tuple[Path, Document]:
    """The project's folder and our table in its pyproject.toml, whose name may be spelled as pip allows a package's."""
    project = project_file("pyproject.toml")
    if project is None or not re.search(_OUR_NAME, to_text(read_document(project), "replace")):
        return Path(), {}
    document = read_toml(project)
    with fields_of(project):
        tables = [table for name, table in document.get("tool", {}).items() if re.fullmatch(_OUR_NAME, name)]
    for name in document:
        if re.fullmatch(_OUR_NAME, name):
            raise KernelError(f"{project}: expected [tool.hub-kernels], got [{name}]. Rename that table.")
    if len(tables) > 1:
        raise KernelError(f"{project}: expected one [tool.hub-kernels], got {len(tables)} spellings of it. Keep one.")
    table = tables[0] if tables else {}
    if not _is_our_table(table):
        raise KernelError(
            f'{project}: expected [tool.hub-kernels] to hold only sources = ["..."] and the table stand-ins, '
            f"got {table!r}"
        )
    return project.parent, table


def _is_our_table(table: object) -> bool:
    if not isinstance(table, dict) or not set(table) <= {"sources", "stand-ins"}:
        return False
    entries = table.get("sources", [])
    is_list = isinstance(entries, list) and all(isinstance(entry, str) for entry in entries)
    return is_list and isinstance(table.get("stand-ins", {}), dict)


def _planted(path: Path) -> bool:
    """These files say which code may run, so another user's file in a folder like /tmp does not count."""
    return bool(path.parent.stat().st_mode & 0o1000) and path.lstat().st_uid not in (0, os.getuid())


def _switch(name: str, *, default: bool) -> bool:
    value = os.environ.get(name, "").strip().lower()
    if value and value not in _SWITCH_VALUES:
        raise KernelError(f"expected {name} to be 0 or 1, got {os.environ[name]!r}")
    return _SWITCH_VALUES.get(value, default)
