"""The pages and files of a simple package index, through requests and pypi-simple, with errors turned into ours."""

import re
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote, urlsplit

import requests
from pypi_simple import ACCEPT_HTML_PREFERRED, DistributionPackage, IndexPage, ProjectPage, parse_links_stream

from ..errors import KernelError
from ..formats.archives import check_download_size
from ..formats.documents import TooLarge, check_document_size, join_document, parse_json
from ..formats.filenames import is_distribution_of
from .shelf import without_secrets
from .transfer import Deadline, patiently, status_of

_CHUNK_BYTES = 64 << 10
_SILENT_SECONDS = 600  # This only ends a thread whose deadline has passed.
_FOR_PEOPLE = re.compile(rb"<(form|input|script)\b", re.IGNORECASE)
_PASSWORD = re.compile(rb"""type=["']?password""", re.IGNORECASE)
_LOGIN = "Give the login in the source, as in https://USER:PASSWORD@HOST/simple/, or in ~/.netrc."

Result = TypeVar("Result")


class Refused(KernelError):
    """The server answered with an error's status."""

    def __init__(self, url: str, status: int) -> None:
        super().__init__(
            f"cannot read {without_secrets(url)} (HTTP {status}). {_LOGIN * (status in (401, 403))}".strip()
        )
        self.status = status


class _Page(NamedTuple):
    url: str  # after any redirects
    data: bytes
    is_json: bool


class IndexClient(requests.Session):
    def __init__(self, url: str) -> None:
        super().__init__()
        parts = urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        user, _, password = (unquote(part).encode() for part in login.partition(":"))
        self.root = f"{parts.scheme}://{host}{parts.path.rstrip('/')}/"
        self._login = (user, password) if login else None
        self.headers["User-Agent"] = "hub-kernels"
        system = ssl.get_default_verify_paths()  # It has a company's own authority, which requests' list lacks.
        self.verify = system.cafile or system.capath or True

    def projects(self) -> dict[str, str] | None:
        """The URL of each project's page. None if there is no root page of use: pip needs none."""
        try:
            page = self._page(self.root)
        except (Refused, TooLarge) as error:
            if isinstance(error, Refused) and error.status not in (400, 403, 404, 405, 410, 501):
                raise
            return None
        try:
            if page.is_json:
                urls = [f"{self.root}{name}/" for name in IndexPage.from_json_data(parse_json(page.data, "")).projects]
            else:
                urls = [link.url for link in parse_links_stream([page.data], page.url)]
        except Exception:
            return None
        found = {last_part(url): url for url in urls}
        asks_for_login = _PASSWORD.search(page.data) or last_part(page.url) != last_part(self.root)
        has_ours = any(is_distribution_of(None, name) for name in found)
        return found if has_ours or (found and not asks_for_login) else None

    def files(self, url: str) -> list[DistributionPackage]:
        page, project = self._page(url), last_part(url)
        try:
            if page.is_json:
                files = ProjectPage.from_json_data(parse_json(page.data, "it"), page.url).packages
            else:
                files = ProjectPage.from_html(project, page.data, page.url).packages
        except Exception as error:  # The parsers raise anything, down to AssertionError.
            words = without_secrets(" ".join(str(error).split()))[-200:]
            raise KernelError(f"expected a page of a package index, and {url} is malformed: {words}") from None
        if not any(last_part(file.url).startswith("hub_kernels_") for file in files) and (
            _FOR_PEOPLE.search(page.data) or last_part(page.url) != project
        ):
            raise KernelError(
                f"expected the files of {project}, got what looks like a login page at {without_secrets(page.url)}. "
                + _LOGIN
            )
        return files

    def read(self, url: str) -> bytes:
        return self._page(url, accept="*/*").data

    def download(self, url: str, path: Path, report: Callable[[int, int], object]) -> None:
        """`report` gets the bytes so far, and their stated number or 0."""

        def save(response: requests.Response, chunks: Iterator[bytes]) -> None:
            check_download_size(path.name, stated := _stated_size(response))
            with path.open("wb") as file:
                for chunk in chunks:
                    file.write(chunk)
                    check_download_size(path.name, file.tell())
                    report(file.tell(), stated)

        self._get(url, {"Accept-Encoding": "identity"}, save)

    def rebuild_auth(self, prepared_request: requests.PreparedRequest, response: requests.Response) -> None:
        """A redirect may also lead back to the index's host."""
        super().rebuild_auth(prepared_request, response)
        if login := self._login_for(prepared_request.url or ""):
            prepared_request.prepare_auth(login)

    def _login_for(self, url: str) -> Any:
        """The login goes to the index's host alone."""
        return None if self.should_strip_auth(self.root, url) else self._login

    def _page(self, url: str, accept: str = ACCEPT_HTML_PREFERRED) -> _Page:
        def read(response: requests.Response, chunks: Iterator[bytes]) -> _Page:
            check_document_size(without_secrets(url), _stated_size(response))
            is_json = "json" in response.headers.get("Content-Type", "")
            return _Page(response.url, join_document(chunks, without_secrets(url)), is_json)

        return self._get(url, {"Accept": accept}, read)

    def _get(
        self, url: str, headers: dict[str, str], take: Callable[[requests.Response, Iterator[bytes]], Result]
    ) -> Result:
        if urlsplit(url).scheme not in ("http", "https"):
            raise KernelError(f"expected an http(s) link in the index, got {without_secrets(url)!r}")
        deadline = Deadline()

        def get() -> Result:
            options = {"headers": headers, "auth": self._login_for(url), "timeout": _SILENT_SECONDS}
            with self.get(url, stream=True, **options) as response:
                response.raise_for_status()
                return take(response, deadline.fed_by(response.iter_content(_CHUNK_BYTES)))

        with _errors(url):
            return patiently(get, deadline)


def last_part(url: str) -> str:
    path = url.partition("#")[0].partition("?")[0]
    return unquote(path.removesuffix("/index.html").rstrip("/").rpartition("/")[2])


def _stated_size(response: requests.Response) -> int:
    return response.raw.length_remaining or 0


@contextmanager
def _errors(url: str) -> Iterator[None]:
    """The messages of requests hold a URL's query, which may be a secret. The first cause doesn't."""
    try:
        yield
    except requests.exceptions.ChunkedEncodingError:
        raise KernelError(f"cannot read {without_secrets(url)}: the download was cut off") from None
    except (requests.RequestException, ValueError) as error:
        if (status := status_of(error) or 0) >= 400:
            raise Refused(url, status) from None
        cause: BaseException = error
        while earlier := cause.__cause__ or cause.__context__:
            cause = earlier
        raise KernelError(without_secrets(f"cannot read {url} ({cause})")) from None
