"""The CPU kernels on lower instruction sets, which only a fresh process can choose."""

from pathlib import Path

import pytest

from ..harness import run_tests_with_capability, run_with_capability

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("capability", ["default", "avx2"])]

EACH_PATH = """
from tests.ssm.conv_cases import DTYPES, conv_case
from tests.ssm.lti_cases import assert_matches

for dtype in DTYPES["cpu"]:
    for options in ({"width": 3, "activation": None}, {"slots": 4, "bounds": [[0, 2, 130, 150], [0, 70, 140, 140]]}):
        case = conv_case("cpu", dtype, channels=531, **options)
        assert_matches(case, case.results() | case())
"""


def test_convolution(monkeypatch, capability):
    """A script starts in half the time of pytest."""
    monkeypatch.chdir(Path(__file__).parents[2])
    assert run_with_capability(capability, "-c", EACH_PATH + "print(dtype)") == "torch.float16\n"


def test_time_invariant_scans(capability):
    files = [Path(__file__).with_name(f"test_{name}.py") for name in ("lti", "diagonal")]
    keywords = "golden or strided or 19 or 20001 or 257-64"
    assert " passed" in run_tests_with_capability(capability, files, keywords)


def test_selective_scan(capability):
    files = [Path(__file__).with_name(f"test_mimo_{name}.py") for name in ("scan", "step")]
    assert " passed" in run_tests_with_capability(
        capability, files, "test_sizes or odd_sizes or split-1 or adjacent-2 or split-8"
    )
