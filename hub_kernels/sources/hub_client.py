"""One Hub repo, through huggingface_hub, with its errors turned into ours."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import HfApi, get_token, hf_hub_url
from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError, RepositoryNotFoundError
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from ..errors import KernelError
from ..formats.documents import join_document
from . import transfer
from .shelf import REPO, without_secrets
from .transfer import Deadline, patiently, response_of, status_of

# Creating a kernel repo needs the Hub's approval, so model repos serve too.
REPO_TYPES = ("kernel", "model")
_NEW_TOKEN = "Set HF_TOKEN to a valid token, or unset it and run `hf auth login`."


class Repo(NamedTuple):
    id: str
    type: str

    def majors(self) -> dict[int, str]:
        """Version N of a kernel is the branch vN. Gives each one's commit."""
        branches = patiently(lambda: HfApi().list_repo_refs(self.id, repo_type=self.type)).branches
        return {int(one.name[1:]): one.target_commit for one in branches if re.fullmatch(r"v[0-9]+", one.name)}

    def commit_of(self, revision: str) -> str:
        return str(patiently(lambda: HfApi().repo_info(self.id, revision=revision, repo_type=self.type)).sha)

    def tree(self, commit: str, folder: str, *, recursive: bool) -> dict[str, int | None]:
        """Paths under a folder, with the size of each file. Empty if there is no such folder."""
        listing = HfApi().list_repo_tree
        try:
            entries = patiently(
                lambda: list(listing(self.id, folder, recursive=recursive, revision=commit, repo_type=self.type)),
                _with_the_clients_pauses(0),
            )
        except RemoteEntryNotFoundError:
            return {}
        return {entry.path: getattr(entry, "size", None) for entry in entries}

    def download(self, commit: str, path: str, size: int, folder: Path) -> Path:
        def download() -> str:
            return HfApi().hf_hub_download(self.id, path, repo_type=self.type, revision=commit, local_dir=folder)

        return Path(patiently(download, _with_the_clients_pauses(size)))

    def read(self, commit: str, path: str) -> bytes | None:
        """A small file, by one request and with no write. None if there is none."""
        url, deadline = hf_hub_url(self.id, path, repo_type=self.type, revision=commit), Deadline()

        def read() -> bytes:
            with get_session().stream("GET", url, headers=build_hf_headers(), follow_redirects=True) as response:
                hf_raise_for_status(response)
                return join_document(deadline.fed_by(response.iter_bytes()), path)

        try:
            return patiently(read, deadline)
        except RemoteEntryNotFoundError:
            return None


def find_repo(repo_id: str) -> tuple[Repo, dict[int, str]]:
    """The repo of either type, and its versions."""
    check_repo_id(repo_id)
    for repo_type in REPO_TYPES:
        repo = Repo(repo_id, repo_type)
        try:
            return repo, repo.majors()
        except Exception as error:
            absent = isinstance(error, RepositoryNotFoundError) or status_of(error) == 404
            if not absent or isinstance(error, GatedRepoError):
                raise
    cure = "For a private one, set HF_TOKEN" + (" to a token that is valid and may read it." if get_token() else ".")
    raise KernelError(f"the Hub has no repo {repo_id} that you may read. {cure}")


def check_repo_id(repo_id: str) -> None:
    if not REPO.fullmatch(repo_id):
        raise KernelError(f"expected a repo such as org/name, got {repo_id!r}")


@contextmanager
def hub_errors(doing: str) -> Iterator[None]:
    """The client's HTTP library, and so the types of its errors, differ between its versions."""
    try:
        yield
    except KernelError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
            raise  # This machine's disk, which the cache explains.
        words = re.sub(r"Bearer \S+", "Bearer ***", " ".join(without_secrets(_cause(error)).split()))
        raise KernelError(f"cannot {doing}: {words}") from None


def _cause(error: Exception) -> str:
    if (status := status_of(error)) not in (401, 403):
        return f"{type(error).__name__}: {error}"
    said = ", ".join(filter(None, [str(status), response_of(error).headers.get("X-Error-Message")]))
    if status == 403 or isinstance(error, GatedRepoError):
        return f"the Hub forbids it ({said}). Ask for access to the repo, or set HF_TOKEN to a token that has it."
    return f"the Hub {'does not accept your token' if get_token() else 'asks for a token'} ({said}). {_NEW_TOKEN}"


def _with_the_clients_pauses(size: int) -> Deadline:
    """For the calls in which the client itself waits for a busy Hub."""
    return Deadline(transfer.LONGEST_PAUSE_SECONDS + size / transfer.SLOWEST_BYTES_A_SECOND)
