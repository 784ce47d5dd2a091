"""The CPU build's other code paths, each of which needs a fresh process."""

from pathlib import Path

import pytest

from ..harness import run_tests_with_capability


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_lower_instruction_set(device, capability):
    """These cases leave out poisoned memory, for which torch spends seconds importing its compiler."""
    files = [Path(__file__).with_name(f"test_{name}.py") for name in ("values", "decoder_ops")]
    keywords = "offset or spoils or every_kind or masks or ordinary or transposed"
    assert " passed" in run_tests_with_capability(capability, files, keywords)
