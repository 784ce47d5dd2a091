"""Where builds come from: installed wheels, folders, Hub repos and package indexes."""

import os
from pathlib import Path

from .. import settings
from ..errors import KernelError
from .shelf import Query, Shelf

HUB_SCHEME = "hf://"


def open_shelf(source: str, query: Query) -> Shelf:
    """List a configured source. Each kind is imported only when it is used."""
    if "://" not in source:
        from .folder import FolderShelf

        return FolderShelf(Path(source).expanduser(), query)
    if not source.startswith((HUB_SCHEME, "http://", "https://")):
        raise KernelError("expected a folder, hf://org/repo or the http(s) URL of a package index")
    if settings.offline():
        variable = "HF_HUB_OFFLINE" if os.environ.get("HF_HUB_OFFLINE") else "TRANSFORMERS_OFFLINE"
        raise KernelError(f"{variable} is set, and the cache has nothing that fits. Run `hub-kernels install` online.")
    if source.startswith(HUB_SCHEME):
        from .hub import open_repo

        return open_repo(source.removeprefix(HUB_SCHEME).strip("/"), query)

    from .index import IndexShelf

    return IndexShelf(source, query)
