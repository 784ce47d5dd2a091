"""A standard simple package index (PEP 503), with each wheel's metadata beside it if it has that (PEP 658)."""

import base64
import http.client
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import parse_qs, unquote, urljoin, urlsplit

from ..errors import KernelError
from ..formats.archives import check_download_size
from ..formats.documents import MAX_DOCUMENT_BYTES, parse_json
from ..formats.filenames import RECORD_HEADER, is_distribution_of
from ..formats.metadata import from_record
from ..formats.variants import Build
from ..locks import waiting
from .shelf import Query, Shelf, without_secrets
from .transfer import TIMEOUT_SECONDS, check_download, retrying

_CHUNK_BYTES = 1 << 20

Link = dict[str, str | None]  # an anchor's attributes


class IndexShelf(Shelf):
    def __init__(self, url: str, query: Query) -> None:
        super().__init__()
        parts = urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        self._origin = (parts.scheme, host)
        self._login = base64.b64encode(unquote(login if ":" in login else f"{login}:").encode()) if login else None
        self._links: dict[str, tuple[str, Link]] = {}
        root = f"{parts.scheme}://{host}{parts.path.rstrip('/')}/"
        for root_url, link in self._page(root):
            if is_distribution_of(query.name, _last_part(link)):
                for page_url, file in self._page(urljoin(root_url, link["href"])):
                    if "data-yanked" not in file:
                        self._links[_last_part(file)] = (page_url, file)
        self.add_files(self._links, query)

    def describe(self, filename: str) -> Build:
        link = self._links[filename][1]
        if "data-core-metadata" not in link and "data-dist-info-metadata" not in link:
            return self.builds[filename]
        parts = urlsplit(self._url(filename))
        _, metadata = self._read(parts._replace(path=f"{parts.path}.metadata", fragment="").geturl())
        record = metadata.partition(RECORD_HEADER.encode())[2]
        return from_record(parse_json(record, f"{filename}.metadata"), f"{filename}.metadata")

    def fetch(self, filename: str, workspace: Path) -> Path:
        from rich.console import Console
        from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn

        url = self._url(filename)
        if not (hashes := parse_qs(urlsplit(url).fragment).get("sha256")):
            raise KernelError("the index gives no SHA-256 for it")
        columns = (TextColumn(filename, markup=False), BarColumn(), DownloadColumn(), TransferSpeedColumn())
        with self._open(url) as response, (workspace / filename).open("wb") as file:
            check_download_size(filename, response.length or 0)
            with Progress(*columns, console=Console(stderr=True)) as progress:
                task = progress.add_task("", total=response.length)
                while chunk := response.read(_CHUNK_BYTES):
                    progress.advance(task, file.write(chunk))
                    check_download_size(filename, file.tell())
        return check_download(workspace / filename, hashes[0])

    def _url(self, filename: str) -> str:
        page_url, link = self._links[filename]
        return urljoin(page_url, link["href"])

    def _page(self, url: str) -> list[tuple[str, Link]]:
        final_url, data = self._read(url)
        parser = _Anchors()
        parser.feed(data.decode("utf-8-sig", errors="replace"))
        return [(final_url, link) for link in parser.links]

    def _read(self, url: str) -> tuple[str, bytes]:
        with self._open(url) as response:
            data = response.read(MAX_DOCUMENT_BYTES + 1)
        if len(data) > MAX_DOCUMENT_BYTES:
            raise KernelError(f"{without_secrets(url)} is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB")
        return response.url, data

    @contextmanager
    def _open(self, url: str) -> Iterator[http.client.HTTPResponse]:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https"):
            raise KernelError(f"expected an http(s) link in the index, got {without_secrets(url)!r}")
        request = urllib.request.Request(url, headers={"Accept": "text/html", "User-Agent": "hub-kernels"})
        if self._login and (parts.scheme, parts.netloc) == self._origin:  # The login goes to the index's host alone.
            request.add_unredirected_header("Authorization", f"Basic {self._login.decode()}")
        try:
            with waiting(), retrying(lambda: urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS)) as response:
                yield response
        except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError, ValueError) as error:
            raise KernelError(without_secrets(f"cannot read {url} ({error})")) from None


class _Anchors(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.links: list[Link] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (link := dict(attrs)).get("href"):
            self.links.append(link)


def _last_part(link: Link) -> str:
    path = (link["href"] or "").partition("#")[0].partition("?")[0]
    return unquote(path.removesuffix("/index.html").rstrip("/").rpartition("/")[2])
