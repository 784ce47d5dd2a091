import pytest

from ..harness import one_thread  # noqa: F401 (a fixture that every test uses)
from .release import unpack


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """A checkout of the release."""
    return unpack(tmp_path_factory.mktemp("released"))
