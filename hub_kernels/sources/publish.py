"""Publishes a release to a Hub repo, in one commit on its version branch, and shows its card on `main`."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants

from ..errors import KernelError
from ..formats.archs import covers, show_archs
from ..formats.filenames import parse_source_name
from ..formats.metadata import files_under, from_record
from ..formats.variants import UNIVERSAL, Build
from ..formats.versions import Version, show
from .card import CARD, card, may_replace, sealed
from .hub_client import REPO_TYPES, Repo, check_repo_id, hub_errors
from .release import Release, read_release
from .repo_index import INDEX, RepoIndex, path_in_repo, read_index
from .transfer import Result, patiently, status_of

_ATTEMPTS = 4  # Jobs that publish side by side move the branch under each other.
_BRANCH_MOVED = 412


class Published(NamedTuple):
    repo: str
    branch: str
    commit: str
    added: list[str]
    notes: list[str]


def publish(
    folder: Path, repo_id: str, *, repo_type: str = "kernel", private: bool = False, kernel: str | None = None
) -> Published:
    check_repo_id(repo_id)
    if repo_type not in REPO_TYPES:
        raise KernelError(f"expected the repo type {' or '.join(REPO_TYPES)}, got {repo_type!r}")
    repo = Repo(repo_id, repo_type)
    with tempfile.TemporaryDirectory(prefix="hub-kernels-") as scratch:
        release = read_release(folder, Path(scratch), kernel)
        with hub_errors(f"publish to {repo_id}"), _kernel_commits_allowed():
            _create(repo, f"v{release.major}", private=private)
            published = _on_a_moving_branch(lambda: _commit(repo, release))
    with hub_errors(f"put the card on main, though {published.branch} is published"), _kernel_commits_allowed():
        _on_a_moving_branch(lambda: _show_card(repo, release.major))
    return published


def _on_a_moving_branch(commit: Callable[[], Result]) -> Result:
    for _ in range(_ATTEMPTS - 1):
        try:
            return commit()
        except Exception as error:
            if status_of(error) != _BRANCH_MOVED:
                raise
    return commit()


def _create(repo: Repo, branch: str, *, private: bool) -> None:
    api = HfApi()
    try:
        patiently(lambda: api.create_repo(repo.id, repo_type=repo.type, private=private or None, exist_ok=True))
    except Exception as error:
        if status_of(error) not in (401, 403):
            raise
        raise KernelError(
            f"the Hub refuses to create the {repo.type} repo {repo.id}. Set HF_TOKEN to a token that may write there. "
            "Kernel repos also need the Hub's approval; without it, use --repo-type model."
        ) from None
    if private and not patiently(lambda: api.repo_info(repo.id, repo_type=repo.type)).private:
        raise KernelError(f"{repo.id} exists and is public, so nothing was published. Make it private first.")
    patiently(lambda: api.create_branch(repo.id, branch=branch, repo_type=repo.type, exist_ok=True))


def _commit(repo: Repo, release: Release) -> Published:
    branch = f"v{release.major}"
    parent = repo.commit_of(branch)
    index = read_index(repo, parent) or RepoIndex(release.name, {}, {})
    added = _new_files(index, release)
    index.files.update({filename: release.files[filename] for filename in added})
    _check_one_source_each(_wheels(index))
    builds = _builds(index, release)
    replaced = {variant: name for variant, name in _widest(builds, index).items() if name in added}
    index.variants.update(replaced)
    notes = _notes(index, builds)
    if not added:
        return Published(repo.id, branch, parent, [], notes)
    contents: dict[str, Path | bytes] = {path_in_repo(filename): release.folder / filename for filename in added}
    stale = []
    for variant, filename in replaced.items():
        folder = release.unpacked[filename]
        contents |= {f"build/{variant}/{name}": folder / name for name in files_under(folder)}
        present = repo.tree(parent, f"build/{variant}", recursive=True)
        stale += [path for path, size in present.items() if size is not None and path not in contents]
    contents |= {INDEX: index.to_json(), CARD: card(repo.id, index.name, release.major, _wheels(index).values())}
    commit = HfApi().create_commit(
        repo.id,
        [*map(CommitOperationDelete, stale), *(CommitOperationAdd(*item) for item in contents.items())],
        commit_message=f"Publish {release.name}",
        commit_description="\n".join(added),
        repo_type=repo.type,
        revision=branch,
        parent_commit=parent,
    )
    return Published(repo.id, branch, commit.oid, added, notes)


def _show_card(repo: Repo, major: int) -> None:
    """The Hub shows the card of `main`, which follows the newest version branch until someone edits it."""
    parent, majors = repo.commit_of("main"), repo.majors()
    if major != max(majors) or not (index := read_index(repo, majors[major])):
        return
    text, present = sealed(card(repo.id, index.name, major, _wheels(index).values())), repo.read(parent, CARD)
    if text != present and may_replace(present):
        HfApi().create_commit(
            repo.id,
            [CommitOperationAdd(CARD, text)],
            commit_message=f"Show the card of v{major}",
            repo_type=repo.type,
            revision="main",
            parent_commit=parent,
        )


def _new_files(index: RepoIndex, release: Release) -> list[str]:
    if index.name != release.name:
        raise KernelError(f"the repo holds the kernel {index.name}, not {release.name}. Use one repo for each kernel.")
    for filename, file in release.files.items():
        if filename in index.files and index.files[filename]["sha256"] != file["sha256"]:
            raise KernelError(
                f"{filename} is published already with other contents, and a published file never changes. "
                "Build again with a higher --version, or take that file out of the folder."
            )
    return sorted(release.files.keys() - index.files.keys())


def _wheels(index: RepoIndex) -> dict[str, Build]:
    return {name: from_record(file["build"], INDEX) for name, file in index.files.items() if "build" in file}


def _check_one_source_each(wheels: dict[str, Build]) -> None:
    """A version means the same code on every GPU, also when its wheels are published one by one."""
    first: dict[tuple[Version, str], str] = {}
    for filename, build in wheels.items():
        other = first.setdefault((build.version, build.variant.backend), filename)
        if wheels[other].source_hash != build.source_hash:
            raise KernelError(f"{filename} is from other sources than {other}. Build again with a higher --version.")


def _builds(index: RepoIndex, release: Release) -> dict[str, Build]:
    """The build that each file can put into build/. A source archive gives the reference, if the kernel has one."""
    builds = _wheels(index)
    for filename in {*release.unpacked, *index.variants.values()}:
        if archive := parse_source_name(filename):
            builds[filename] = Build(*archive, UNIVERSAL)
    return builds


def _widest(builds: dict[str, Build], index: RepoIndex) -> dict[str, str]:
    """A variant's name carries no arch, so its folder gets the newest build with the most archs."""
    by_variant = defaultdict(list)
    for filename, build in builds.items():
        in_place = filename in index.variants.values()
        by_variant[str(build.variant)].append((build.version, len(build.archs), in_place, filename))
    return {variant: max(choices)[-1] for variant, choices in by_variant.items()}


def _notes(index: RepoIndex, builds: dict[str, Build]) -> list[str]:
    notes = []
    newest = max((build.version for build in builds.values()), default=())
    for variant, filename in sorted(index.variants.items()):
        held = builds[filename]
        siblings = [
            build for build in builds.values() if (build.variant, build.version) == (held.variant, held.version)
        ]
        if not all(covers(held.archs, sibling.archs) for sibling in siblings):
            notes.append(
                f"build/{variant} holds only {show_archs(held.archs)}, so Hugging Face's loader lacks the other archs. "
                "Publish a wheel with all of them: `hub-kernels build --combined`."
            )
        if held.version < newest:
            notes.append(f"build/{variant} still holds version {show(held.version)}.")
    if not any((archive := parse_source_name(name)) and archive[1] >= newest for name in index.files):
        notes.append("There is no source archive, so a machine that no wheel fits cannot build the kernel.")
    return notes


@contextmanager
def _kernel_commits_allowed() -> Iterator[None]:
    """Clients before 2.4 refuse to commit to kernel repos, though they would send the right requests."""
    missing = "kernel" not in constants.REPO_TYPES
    if missing:
        constants.REPO_TYPES.append("kernel")
    try:
        yield
    finally:
        if missing:
            constants.REPO_TYPES.remove("kernel")
