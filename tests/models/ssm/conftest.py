"""These tests run on the native `ssm` build, like those of its ops."""

from ...harness import fallbacks, one_thread  # noqa: F401
from ...ssm.conftest import device, kernel, pytest_generate_tests  # noqa: F401
