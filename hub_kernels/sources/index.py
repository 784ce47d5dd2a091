"""A standard simple package index (PEP 503 or 691), with each wheel's metadata beside it if it has that (PEP 658)."""

from pathlib import Path

from pypi_simple import DistributionPackage
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn

from ..build import workspace
from ..errors import KernelError, announce
from ..formats.documents import parse_json
from ..formats.filenames import RECORD_HEADER, is_distribution_of, likely_distributions
from ..formats.metadata import from_record
from ..formats.variants import Build
from .index_client import IndexClient, Refused, last_part
from .shelf import NoSuchVersion, Query, Shelf
from .transfer import check_download


class IndexShelf(Shelf):
    def __init__(self, url: str, query: Query) -> None:
        super().__init__()
        self._client = IndexClient(url)
        if (projects := self._client.projects()) is None:
            files = self._guessed_files(query)
        else:
            backend = query.machine.backend if query.machine else None
            pages = [page for name, page in projects.items() if is_distribution_of(query.name, name, backend)]
            files = [file for page in pages for file in self._client.files(page)]
        self._files = {last_part(file.url): file for file in files if not file.is_yanked}
        self.add_files(self._files, query)

    def describe(self, filename: str) -> Build:
        if not self._files[filename].has_metadata:
            return self.builds[filename]
        record = self._client.read(self._files[filename].metadata_url).partition(RECORD_HEADER.encode())[2]
        return from_record(parse_json(record, f"{filename}.metadata"), f"{filename}.metadata")

    def fetch(self, filename: str, workspace: Path) -> Path:
        file, path = self._files[filename], workspace / filename
        if "sha256" not in file.digests:
            raise KernelError("the index gives no SHA-256 for it")
        columns = (TextColumn(filename, markup=False), BarColumn(), DownloadColumn(), TransferSpeedColumn())
        with Progress(*columns, console=Console(stderr=True)) as progress:
            task = progress.add_task("", total=None)
            self._client.download(
                file.url, path, lambda done, of: progress.update(task, completed=done, total=of or None)
            )
        return check_download(path, file.digests["sha256"])

    def _guessed_files(self, query: Query) -> list[DistributionPackage]:
        """Archs are part of a distribution's name, so without a list of projects the likely names are asked for."""
        root, name = self._client.root, query.name or ""
        if not query.machine:
            announce(f"{root} lists no projects, so only the wheels of {name} for the CPU and the release archs count")
        files, forbidden = [], None
        for project in likely_distributions(name, query.machine, workspace.release_archs()):
            try:
                files += self._client.files(f"{root}{project}/")
            except Refused as error:
                if error.status not in (403, 404):
                    raise
                forbidden = error if error.status == 403 else forbidden  # Object stores say this of a missing page.
        if not files:
            raise forbidden or NoSuchVersion(
                f"it lists no projects, and has no fitting page of {name}. Check the URL: most end in /simple/."
            )
        return files
