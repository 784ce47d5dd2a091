"""One Hub repo, through huggingface_hub, with its errors turned into ours."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from huggingface_hub import HfApi, constants, hf_hub_download
from huggingface_hub.errors import RemoteEntryNotFoundError
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from ..errors import KernelError
from .shelf import REPO, without_secrets
from .transfer import TIMEOUT_SECONDS, retrying, status_of

# Creating a kernel repo needs the Hub's approval, so model repos serve too.
REPO_TYPES = ("kernel", "model")


class Repo(NamedTuple):
    id: str
    type: str

    def majors(self) -> dict[int, str]:
        """Version N of a kernel is the branch vN. Gives each one's commit."""
        branches = get_json(f"{self.type}s/{self.id}/refs")["branches"]
        named = ((re.fullmatch(r"v(\d+)", branch["name"]), branch["targetCommit"]) for branch in branches)
        return {int(match[1]): commit for match, commit in named if match}

    def commit_of(self, revision: str) -> str:
        return str(get_json(f"{self.type}s/{self.id}/revision/{quote(revision, safe='')}")["sha"])

    def tree(self, commit: str, folder: str, *, recursive: bool) -> dict[str, int | None]:
        """Paths under a folder, with the size of each file. Empty if there is no such folder."""
        listing = HfApi().list_repo_tree
        try:
            entries = retrying(
                lambda: list(listing(self.id, folder, recursive=recursive, revision=commit, repo_type=self.type))
            )
        except RemoteEntryNotFoundError:
            return {}
        return {entry.path: getattr(entry, "size", None) for entry in entries}

    def download(self, commit: str, path: str, folder: Path) -> Path:
        return Path(
            retrying(lambda: hf_hub_download(self.id, path, repo_type=self.type, revision=commit, local_dir=folder))
        )

    def read(self, commit: str, path: str, limit: int) -> bytes | None:
        """A small file, by one request and with no write. None if there is none."""
        prefix = "" if self.type == "model" else f"{self.type}s/"
        url = f"{constants.ENDPOINT}/{prefix}{self.id}/resolve/{commit}/{quote(path)}"
        try:
            return retrying(lambda: _read(url, limit))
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
            if status_of(error) not in (401, 404):
                raise
    raise KernelError(f"the Hub has no repo {repo_id} that you may read. For a private one, set HF_TOKEN.")


def check_repo_id(repo_id: str) -> None:
    if not REPO.fullmatch(repo_id):
        raise KernelError(f"expected a repo such as org/name, got {repo_id!r}")


def get_json(path: str) -> Any:
    def get() -> Any:
        url = f"{constants.ENDPOINT}/api/{path}"
        response = get_session().get(url, headers=build_hf_headers(), timeout=TIMEOUT_SECONDS)
        hf_raise_for_status(response)
        return response.json()

    return retrying(get)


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
        words = re.sub(r"Bearer \S+", "Bearer ***", " ".join(without_secrets(str(error)).split()))
        raise KernelError(f"cannot {doing}: {type(error).__name__}: {words}") from None


def _read(url: str, limit: int) -> bytes:
    options: dict[str, Any] = {"headers": build_hf_headers(), "timeout": TIMEOUT_SECONDS, "follow_redirects": True}
    with get_session().stream("GET", url, **options) as response:
        hf_raise_for_status(response)
        data = bytearray()
        for chunk in response.iter_bytes():
            data += chunk
            if len(data) > limit:
                raise KernelError(f"{without_secrets(url)} is over the limit of {limit >> 20} MiB")
    return bytes(data)
