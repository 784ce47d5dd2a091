"""A kernel's build.toml, in Hugging Face's editions 4 to 6."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import KernelError
from ..formats.archs import Arch, parse_arch
from ..formats.documents import Document, read_toml
from ..formats.versions import Version, parse_version

MANIFEST = "build.toml"
NAME = re.compile(r"[a-z][a-z0-9-]{0,62}[a-z0-9]")
BACKENDS = ("cann", "cpu", "cuda", "metal", "neuron", "rocm", "tpu", "xpu")

# A schema maps each key to its type. `list` is a list of strings, and `object` is checked where it is used.
_FRAMEWORKS: dict[str, dict[str, type]] = {
    "torch": {"minver": str, "maxver": str, "stable-abi": object}
    | dict.fromkeys(("src", "include", "pyext", "cxx-flags"), list),
    "torch-noarch": dict.fromkeys(("pyext", "cuda_capabilities", "rocm_archs"), list),
    "tvm-ffi": dict.fromkeys(("src", "include", "pyext", "cxx-flags"), list),
    "mlx-noarch": {"pyext": list},
}
_DEPENDS: dict[str, type] = {"python-depends": list, "kernel-depends": object}
_GENERAL: dict[str, type] = (
    {"version": int, "edition": int, "backends": list}
    | dict.fromkeys(("name", "license", "upstream", "source", "build-layout"), str)
    | dict.fromkeys(("hub", *BACKENDS), dict)
    | _DEPENDS
)
_TABLE: dict[str, type] = dict.fromkeys(("backend", "language", "cuda-minver", "cargo-manifest"), str) | dict.fromkeys(
    (
        "src",
        "depends",
        "include",
        "cxx-flags",
        "cuda-capabilities",
        "cuda-flags",
        "rocm-archs",
        "hip-flags",
        "sycl-flags",
    ),
    list,
)
_TYPE_NAMES = {str: "a string", int: "an integer", list: "a list of strings", dict: "a table"}


class Table(NamedTuple):
    """Files that are compiled with the same flags."""

    name: str
    backend: str
    language: str
    src: tuple[str, ...]
    include: tuple[str, ...]
    depends: tuple[str, ...]
    cxx_flags: tuple[str, ...]
    cuda_flags: tuple[str, ...]
    archs: tuple[Arch, ...]
    cuda_minver: Version

    @property
    def tier(self) -> str | None:
        """Tier tables are alternatives: each GPU arch gets the one that fits it best."""
        return self.name.removeprefix("tier_") if self.backend == "cuda" and self.name.startswith("tier_") else None


class Manifest(NamedTuple):
    name: str
    major: int
    license: str
    backends: tuple[str, ...]
    framework: str
    binding: Table
    tables: tuple[Table, ...]
    document: Document

    @property
    def python_name(self) -> str:
        return self.name.replace("-", "_")

    @property
    def repo(self) -> str | None:
        return self.document["general"].get("hub", {}).get("repo-id")

    @property
    def pyext(self) -> tuple[str, ...]:
        return ("py", "pyi", *self.document[self.framework].get("pyext", ()))

    def tables_for(self, backend: str) -> list[Table]:
        return [table for table in self.tables if table.backend == backend]

    def stable_abi(self, backend: str) -> Version | None:
        stated = self.document[self.framework].get("stable-abi")
        text = stated.get(backend) if isinstance(stated, dict) else stated
        return parse_version(text) if text else None

    def bounds(self, of: str) -> tuple[Version | None, Version | None]:
        """The oldest and newest supported version of "torch" or "cuda"."""
        table = self.document.get("torch", {}) if of == "torch" else self.document["general"].get(of, {})
        oldest, newest = (parse_version(table[key]) if key in table else None for key in ("minver", "maxver"))
        return oldest, newest

    def depends(self, key: str, backend: str) -> list[Any]:
        general = self.document["general"]
        return [*general.get(key, ()), *general.get(backend, {}).get(key, ())]


def read_manifest(folder: Path) -> Manifest:
    document = read_toml(folder / MANIFEST)
    try:
        return parse_manifest(document)
    except KernelError as error:
        raise KernelError(f"{folder / MANIFEST}: {error}") from None


def parse_manifest(document: Document) -> Manifest:
    _check(document, "the file", dict.fromkeys(("general", "kernel", *_FRAMEWORKS), dict), "general")
    general = document["general"]
    _check_general(general)
    frameworks = [name for name in _FRAMEWORKS if name in document]
    if len(frameworks) != 1:
        raise KernelError(f"expected exactly one of the tables {', '.join(_FRAMEWORKS)}, got {len(frameworks)}")
    framework = frameworks[0]
    _check(document[framework], f"[{framework}]", _FRAMEWORKS[framework])
    _check_stable_abi(document[framework].get("stable-abi", {}))
    edition = general.get("edition", 4)
    manifest = Manifest(
        name=general["name"],
        major=general["version"],
        license=general["license"],
        backends=tuple(general["backends"]),
        framework=framework,
        binding=_table(framework, "", "cpp", document[framework]),
        tables=tuple(_kernel_table(name, table, edition) for name, table in document.get("kernel", {}).items()),
        document=document,
    )
    for bounded in ("torch", "cuda"):
        manifest.bounds(bounded)
    return manifest


def _check_general(general: Document) -> None:
    edition = general.get("edition", 4)
    if edition not in (4, 5, 6):
        raise KernelError(f"expected edition 4, 5 or 6, got {edition!r}")
    _check(general, "[general]", _GENERAL, "name", "version", "license", "backends")
    if not NAME.fullmatch(general["name"]):
        raise KernelError(f"expected a name of lowercase letters, digits and dashes, got {general['name']!r}")
    if general["version"] < 0:
        raise KernelError(f"expected a version of 0 or more, got {general['version']}")
    if not general["license"].isprintable():
        raise KernelError(f"expected a license on one line, got {general['license']!r}")
    _check(general.get("hub", {}), "[general.hub]", {"repo-id": str, "branch": str})
    for backend in general["backends"]:
        _check_backend(backend, "[general]")
    for backend in BACKENDS:
        _check(general.get(backend, {}), f"[general.{backend}]", {"minver": str, "maxver": str} | _DEPENDS)
    for table in (general, *(general.get(backend, {}) for backend in BACKENDS)):
        entries = table.get("kernel-depends", [])
        if not isinstance(entries, list) or not all(isinstance(one, dict) and "repo-id" in one for one in entries):
            raise KernelError(f"expected kernel-depends to list tables with a repo-id, got {entries!r}")


def _check_stable_abi(stated: object) -> None:
    for version in stated.values() if isinstance(stated, dict) else [stated]:
        if not isinstance(version, str) or len(parse_version(version)) != 2:
            raise KernelError(f'expected stable-abi to be a torch version in quotes, such as "2.10", got {version!r}')


def _check_backend(backend: str, where: str) -> None:
    if backend not in BACKENDS:
        raise KernelError(f"{where}: expected a backend among {', '.join(BACKENDS)}, got {backend!r}")


def _kernel_table(name: str, table: Document, edition: int) -> Table:
    where = f"[kernel.{name}]"
    key, other = ("language", "backend") if edition >= 6 else ("backend", "language")
    if isinstance(table, dict) and other in table:
        raise KernelError(f"{where}: edition {edition} has the key {key!r} in place of {other!r}")
    _check(table, where, _TABLE, key, "src")
    language, _, backend = (table[key] if edition >= 6 else f"cpp-{table[key]}").partition("-")
    backend = {"cuda-oxide": "cuda", "cutile": "cuda"}.get(backend, backend)
    _check_backend(backend, where)
    parsed = _table(name, backend, language, table)
    if parsed.tier is not None and not (re.fullmatch(r"\w+", parsed.tier, re.ASCII) and parsed.archs):
        raise KernelError(f"{where}: a tier needs cuda-capabilities, and a name of letters, digits and underscores")
    return parsed


def _table(name: str, backend: str, language: str, table: Document) -> Table:
    for path in (*table.get("src", ()), *table.get("include", ())):
        if path.startswith("/") or not path.isprintable():
            raise KernelError(f"expected a path relative to {MANIFEST}, got {path!r}")
    return Table(
        name=name,
        backend=backend,
        language=language,
        src=tuple(table.get("src", ())),
        include=tuple(table.get("include", ())),
        depends=tuple(table.get("depends", ())),
        cxx_flags=tuple(table.get("cxx-flags", ())),
        cuda_flags=tuple(table.get("cuda-flags", ())),
        archs=tuple(map(parse_arch, table.get("cuda-capabilities", ()))),
        cuda_minver=parse_version(table.get("cuda-minver", "0")),
    )


def _check(table: object, where: str, schema: dict[str, type], *required: str) -> None:
    if not isinstance(table, dict):
        raise KernelError(f"expected {where} to be a table, got {table!r}")
    for key, value in table.items():
        if key not in schema:
            raise KernelError(f"{where} has the unknown key {key!r}; expected one of {', '.join(sorted(schema))}")
        kind = schema[key]
        if kind is not object and not _is_of(value, kind):
            raise KernelError(f"{where}: expected {key} to be {_TYPE_NAMES[kind]}, got {value!r}")
    for key in required:
        if key not in table:
            raise KernelError(f"{where} lacks the key {key!r}")


def _is_of(value: object, kind: type) -> bool:
    return type(value) is kind and (not isinstance(value, list) or all(isinstance(item, str) for item in value))
