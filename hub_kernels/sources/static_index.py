"""Writes a simple package index that any static web server can serve, for our loader and for pip."""

import hashlib
import shutil
from collections import defaultdict
from html import escape
from pathlib import Path
from urllib.parse import quote

from ..build.manifest import MANIFEST
from ..errors import KernelError
from ..formats.archives import read_core_metadata
from ..formats.metadata import hash_file
from .folder import FolderShelf
from .shelf import ANY_KERNEL


def write_index(folder: Path) -> dict[str, list[str]]:
    """Write `folder`/simple/ for the wheels and source archives in `folder`. Returns each project's files."""
    projects: dict[str, list[str]] = defaultdict(list)
    for filename in release_files(folder):
        projects[filename.partition("-")[0].replace("_", "-")].append(filename)
    pages = {name: _page(name, [_link(folder / file) for file in files]) for name, files in projects.items()}
    simple = folder / "simple"
    for name, page in pages.items():
        (simple / name).mkdir(parents=True, exist_ok=True)
        (simple / name / "index.html").write_text(page)
    (simple / "index.html").write_text(_page("Kernels", [_anchor(name, href=f"{name}/") for name in pages]))
    for gone in simple.glob("hub-kernels-*"):
        if gone.name not in pages:
            shutil.rmtree(gone)
    return dict(projects)


def release_files(folder: Path) -> list[str]:
    shelf = FolderShelf(folder, ANY_KERNEL) if folder.is_dir() and any(folder.iterdir()) else None
    if not shelf or not shelf.versions():
        if (folder / MANIFEST).is_file():
            raise KernelError(
                f"expected a folder with kernel wheels, got the source folder {folder}. "
                f"Run `hub-kernels build {folder} --out dist`, and give dist instead."
            )
        raise KernelError(
            f"expected a folder with kernel wheels, got {folder}. Run `hub-kernels build --out {folder}`."
        )
    return sorted([*shelf.builds, *shelf.archives])


def _link(file: Path) -> str:
    attributes = {"href": f"../../{quote(file.name)}#sha256={hash_file(file).hex()}"}
    if file.suffix == ".whl":
        metadata = read_core_metadata(file)
        file.with_name(f"{file.name}.metadata").write_bytes(metadata)
        attributes["data-core-metadata"] = f"sha256={hashlib.sha256(metadata).hexdigest()}"
    return _anchor(file.name, **attributes)


def _anchor(text: str, **attributes: str) -> str:
    listed = " ".join(f'{name}="{escape(value)}"' for name, value in attributes.items())
    return f"<a {listed}>{escape(text)}</a><br>"


def _page(title: str, anchors: list[str]) -> str:
    head = f'<head><meta name="pypi:repository-version" content="1.0"><title>{escape(title)}</title></head>'
    return "\n".join(["<!DOCTYPE html>", f"<html>{head}<body>", *anchors, "</body></html>", ""])
