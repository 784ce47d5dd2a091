"""Writes a variant folder: the kernel's package, its library, `_ops.py` and metadata.json."""

from pathlib import Path

from ..formats.documents import to_json
from ..formats.metadata import METADATA, OUR_KEY, content_hash, digest_files, to_record
from .elf import symbol_floors
from .library import build_library
from .plan import Plan
from .source import ops_module_text


def build_folder(plan: Plan, workspace: Path, *, verbose: bool = False) -> Path:
    """Build in an empty folder, and return the variant folder inside it."""
    source, build = plan.source, plan.build
    folder = workspace / str(build.variant)
    for path in source.package_files():
        target = folder / Path(path).relative_to(source.package)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(source.read(path))
    library = None
    if plan.units:
        (workspace / "compile").mkdir()
        library = build_library(plan, workspace / "compile", verbose=verbose)
        library = library.rename(folder / library.name)
        build = build._replace(glibc=symbol_floors(library).get("GLIBC"))
    (folder / "_ops.py").write_text(ops_module_text(build.id, library.name if library else None))
    digests = digest_files(folder)
    build = build._replace(content_hash=content_hash(digests))
    backend = {"type": "cpu" if build.variant.backend == "universal" else build.variant.backend}
    metadata = {
        "name": build.name,
        "id": build.id,
        "version": build.version[0],
        "license": source.manifest.license,
        "python-depends": build.python_depends,
        "backend": backend | ({"archs": [str(arch) for arch in build.archs]} if build.archs else {}),
        "digest": {"algorithm": "sha256", "files": digests},
        OUR_KEY: to_record(build),
    }
    (folder / METADATA).write_bytes(to_json(metadata))
    return folder
