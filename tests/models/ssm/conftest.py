"""These tests run on the native `ssm` build, like those of its ops."""

import pytest

from hub_kernels import models

from ...harness import fallbacks, one_thread  # noqa: F401
from ...ssm.conftest import device, kernel, pytest_generate_tests  # noqa: F401


@pytest.fixture
def ordinary_calls(monkeypatch):
    """Gets an entry for each call of a backbone, which a replayed step doesn't make. A hook would prevent replays."""
    calls, forward = [], models.Mamba3Model.forward
    monkeypatch.setattr(
        models.Mamba3Model, "forward", lambda *args, **kwargs: calls.append(1) or forward(*args, **kwargs)
    )
    return calls
