"""The tests of the pages on loading and writing kernels, run on the released pages where their snippets differ."""

import pytest

from ..hub import test_pages, test_template
from ..hub.conftest import cache, files, hub, restart  # noqa: F401 (fixtures)
from ..hub.test_pages import (  # noqa: F401 (tests and their fixtures)
    moe,
    offline,
    release,
    test_a_filled_cache_serves,
    test_each_source_of_the_project_serves,
    test_each_way_serves_a_gpu_host,
    test_locking,
    test_the_cache,
    test_the_three_kinds_of_name,
)
from ..hub.test_template import kernel, shared, test_the_documented_way_from_new_to_a_user  # noqa: F401
from ..pages import DOCS, snippets


@pytest.fixture(autouse=True)
def _released_pages(released, request, monkeypatch):
    page = {"offline": "offline.md", "kernel": "authoring.md"}
    name = next((page[fixture] for fixture in request.fixturenames if fixture in page), "using.md")
    docs = released / "docs"
    if all(snippets(docs / name, language) == snippets(DOCS / name, language) for language in ("python", "sh", "toml")):
        pytest.skip("today's page has the same snippets, which tests/hub runs")
    monkeypatch.setattr(test_pages, "USING", docs / "using.md")
    monkeypatch.setattr(test_pages, "OFFLINE", docs / "offline.md")
    monkeypatch.setattr(test_template, "DOCS", docs)
