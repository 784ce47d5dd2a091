"""The kernels that ship with hub-kernels, as the root build.toml lists them."""

from functools import cache

from ..formats.archs import Arch, parse_arch
from ..formats.documents import Document, check_format, read_toml
from ..formats.versions import parse_release
from .bundled import ROOT
from .manifest import MANIFEST
from .source import Source


def members() -> list[str]:
    return list(_workspace()["members"])


def member(name: str) -> Source | None:
    entry = _workspace()["members"].get(name)
    return Source(ROOT / entry["path"], parse_release(entry["version"]), known_good=True) if entry else None


def release_archs() -> list[Arch]:
    return [parse_arch(arch) for arch in _workspace()["release-archs"]]


@cache
def _workspace() -> Document:
    workspace = read_toml(ROOT / MANIFEST)["workspace"]
    check_format(workspace, ROOT / MANIFEST)
    return workspace
