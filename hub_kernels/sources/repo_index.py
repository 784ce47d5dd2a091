"""hub-kernels.json: what a version branch holds, so that a build is chosen from one small file."""

from typing import NamedTuple

from ..formats.documents import FORMAT, Document, check_format, fields_of, parse_json, to_json
from ..formats.filenames import parse_source_name
from .hub_client import Repo

INDEX = "hub-kernels.json"


class RepoIndex(NamedTuple):
    name: str
    files: dict[str, Document]  # by file name: sha256, size, and for a wheel its build's record
    variants: dict[str, str]  # the folders in build/, and the file that each was made from

    def to_json(self) -> bytes:
        return to_json({"format": FORMAT} | self._asdict())


def path_in_repo(filename: str) -> str:
    return f"{'source' if parse_source_name(filename) else 'wheels'}/{filename}"


def read_index(repo: Repo, commit: str) -> RepoIndex | None:
    if (data := repo.read(commit, INDEX)) is None:
        return None
    document = parse_json(data, INDEX)
    check_format(document, INDEX)
    with fields_of(INDEX):
        files = {
            name: file | {"sha256": str(file["sha256"]), "size": int(file["size"])}
            for name, file in document["files"].items()
        }
        return RepoIndex(str(document["name"]), files, dict(document["variants"]))
