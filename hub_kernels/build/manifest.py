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

_FRAMEWORKS = ("torch", "torch-noarch", "tvm-ffi", "mlx-noarch")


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


def read_manifest(folder: Path, *, known_good: bool = False) -> Manifest:
    """`known_good` spares a warm load the import of the schema."""
    document = read_toml(folder / MANIFEST)
    try:
        return _manifest(document) if known_good else parse_manifest(document)
    except KernelError as error:
        raise KernelError(f"{folder / MANIFEST}: {error}") from None


def parse_manifest(document: Document) -> Manifest:
    from .schema import check_schema

    general = document.get("general")
    # First, since another edition has other keys.
    if isinstance(general, dict) and general.get("edition", 4) not in (4, 5, 6):
        raise KernelError(f"expected edition 4, 5 or 6, got {general['edition']!r}")
    check_schema(document)
    return _manifest(document)


def _manifest(document: Document) -> Manifest:
    general = document["general"]
    if not NAME.fullmatch(general["name"]):
        raise KernelError(f"expected a name of lowercase letters, digits and dashes, got {general['name']!r}")
    if not general["license"].isprintable():
        raise KernelError(f"expected a license on one line, got {general['license']!r}")
    for backend in general["backends"]:
        _check_backend(backend, "[general]")
    frameworks = [name for name in _FRAMEWORKS if name in document]
    if len(frameworks) != 1:
        raise KernelError(f"expected exactly one of the tables {', '.join(_FRAMEWORKS)}, got {len(frameworks)}")
    framework = frameworks[0]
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


def _check_stable_abi(stated: str | dict[str, str]) -> None:
    for version in stated.values() if isinstance(stated, dict) else [stated]:
        if len(parse_version(version)) != 2:
            raise KernelError(f'expected stable-abi to be a torch version, such as "2.10", got {version!r}')


def _check_backend(backend: str, where: str) -> None:
    if backend not in BACKENDS:
        raise KernelError(f"{where}: expected a backend among {', '.join(BACKENDS)}, got {backend!r}")


def _kernel_table(name: str, table: Document, edition: int) -> Table:
    where = f"[kernel.{name}]"
    key, other = ("language", "backend") if edition >= 6 else ("backend", "language")
    if other in table:
        raise KernelError(f"{where}: edition {edition} has the key {key!r} in place of {other!r}")
    if key not in table:
        raise KernelError(f"{where} lacks the key {key!r}")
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
