"""What only a fresh process shows: the very first call, no kernel at all, and the lower instruction sets."""

from pathlib import Path

import pytest

from ..harness import run_python, run_tests_with_capability

pytestmark = pytest.mark.slow

SCRIPT = """
import torch
import hub_kernels
from tests.rowwise.cases import OPS, assert_matches, random_case

for op in OPS:
    case = random_case(op, "cpu", torch.float32, 5, 37)
    assert_matches(case, case.results({function}))
print(*(record.origin for record in hub_kernels.loaded()))
"""


@pytest.mark.cpu_only
def test_first_call_is_compiled(device):
    function = "torch.compile(getattr(hub_kernels.ops, op), fullgraph=True, backend='eager')"
    assert run_python("-c", SCRIPT.format(function=function)) in ("cache\n", "installed\n")


def test_without_a_kernel():
    assert run_python("-c", SCRIPT.format(function=None), HUB_KERNELS_DISABLE="1", HUB_KERNELS_STRICT="0") == "reference\n"


@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_lower_instruction_set(capability):
    files = [Path(__file__).with_name(f"test_{name}.py") for name in ("shapes", "values")]
    assert " passed" in run_tests_with_capability(capability, files, "widths or spoils or every_kind or masks")
