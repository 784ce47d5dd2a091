"""Hub repos: ours, which hold wheels and an index, and those of Hugging Face's builder."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import HfApi

from ..errors import KernelError
from ..formats.archives import check_download_size, check_relative, check_size
from ..formats.documents import parse_json
from ..formats.metadata import METADATA, from_metadata, from_record, is_bytecode
from ..formats.variants import UNIVERSAL, Build, parse_variant
from ..locks import waiting
from .hub_client import Repo, find_repo, hub_errors
from .repo_index import INDEX, RepoIndex, path_in_repo, read_index
from .shelf import BadMetadata, NoSuchVersion, Query, Shelf, how_to_trust
from .transfer import check_download, patiently, status_of

_PARALLEL_DOWNLOADS = 8


def open_repo(repo_id: str, query: Query) -> Shelf:
    """The revision that was asked for, or else the newest version branch that has a wanted version."""
    with hub_errors(f"read {repo_id} on the Hub"):
        repo, majors = find_repo(repo_id)
        if query.kernel_repo_only and repo.type != "kernel":
            raise KernelError(
                f"{repo_id} is a {repo.type} repo, and trust in its publisher covers kernel repos alone. "
                + how_to_trust(repo_id)
            )
        if query.revision:
            commit = repo.commit_of(query.revision)
            return _open_commit(repo, commit, None, query)
        for major, commit in sorted(majors.items(), reverse=True):
            if query.major in (None, major):
                shelf = _open_commit(repo, commit, major, query)
                if any(map(query.accepts, shelf.versions())) or (shelf.unsupported and not shelf.builds):
                    return shelf
    branches = ", ".join(f"v{major}" for major in sorted(majors)) or "none"
    raise NoSuchVersion(f"{repo_id} has no such version of {query.name or 'its kernel'} (version branches: {branches})")


def is_trusted_publisher(repo_id: str) -> bool:
    with hub_errors(f"ask the Hub about the publisher of {repo_id}"):
        try:
            overview = patiently(lambda: HfApi().get_organization_overview(repo_id.partition("/")[0]))
        except Exception as error:
            if status_of(error) == 404:  # A person, not an organization.
                return False
            raise
        return getattr(overview, "trustedKernelPublisher", None) is True


def _open_commit(repo: Repo, commit: str, major: int | None, query: Query) -> Shelf:
    index = read_index(repo, commit)
    shelf = WheelShelf(repo, index, query) if index else VariantShelf(repo, commit, major, query)
    shelf.repo, shelf.commit = repo.id, commit
    return shelf


@contextmanager
def _of_one_build() -> Iterator[None]:
    try:
        yield
    except KernelError as error:
        raise BadMetadata(str(error)) from None


class WheelShelf(Shelf):
    def __init__(self, repo: Repo, index: RepoIndex, query: Query) -> None:
        super().__init__()
        self._repo, self._files = repo, index.files
        self.add_files(index.files, query)

    def describe(self, filename: str) -> Build:
        with _of_one_build():
            return from_record(self._files[filename].get("build", {}), f"{filename} in {INDEX}")

    def fetch(self, filename: str, workspace: Path) -> Path:
        check_download_size(filename, size := self._files[filename]["size"])
        with hub_errors(f"download {filename}"):
            path = self._repo.download(self.commit, path_in_repo(filename), size, workspace / "download")
        return check_download(path, self._files[filename]["sha256"])


class VariantShelf(Shelf):
    """Loose files under build/<variant>/, whose hashes are in each variant's metadata.json."""

    def __init__(self, repo: Repo, commit: str, major: int | None, query: Query) -> None:
        super().__init__()
        self._repo, self.commit = repo, commit
        self._described: dict[str, Build] = {}
        names = [path.removeprefix("build/") for path in repo.tree(commit, "build", recursive=False)]
        variants = {name: variant for name in names if (variant := parse_variant(name))}
        self.unsupported = [name for name in names if name not in variants]
        kernel = Build("", (major or 0, 0, 0), UNIVERSAL)
        if variants and (query.name or major is None):  # Only the metadata says which kernel and version this is.
            kernel = self._first_described(list(variants))
        if query.names(kernel.name):
            self.builds = {name: Build(kernel.name, kernel.version, variant) for name, variant in variants.items()}

    def describe(self, filename: str) -> Build:
        if filename not in self._described:
            path = f"build/{filename}/{METADATA}"
            with hub_errors(f"read {path}"):
                data = self._repo.read(self.commit, path)
            if data is None:
                raise BadMetadata(f"the repo has no {path}")
            with _of_one_build():
                self._described[filename] = from_metadata(parse_json(data, path), filename, path)
        return self._described[filename]

    def _first_described(self, variants: list[str]) -> Build:
        """A repo keeps the variants of older builders, whose metadata may lack fields."""
        for name in variants[:-1]:
            with suppress(BadMetadata):
                return self.describe(name)
        return self.describe(variants[-1])

    def fetch(self, filename: str, workspace: Path) -> Path:
        folder = f"build/{filename}"
        with hub_errors(f"download {folder}"):
            tree = self._repo.tree(self.commit, folder, recursive=True)
            sizes = {path: size for path, size in tree.items() if size is not None and not is_bytecode(path)}
            check_size(folder, len(sizes), sum(sizes.values()))
            for path in sizes:
                check_relative(path, self.repo)
            with waiting(), ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
                into = workspace / "download"
                list(pool.map(lambda path: self._repo.download(self.commit, path, sizes[path], into), sizes))
        return workspace / "download" / folder

    def fetch_build(self, filename: str, workspace: Path) -> Path:
        return self.fetch(filename, workspace)
