"""What only a fresh process shows: the very first call, no kernel at all, and the lower instruction sets."""

from pathlib import Path

import pytest

from ..harness import run_python, run_tests_with_capability

pytestmark = pytest.mark.slow

SCRIPT = """
import torch
import hub_kernels
from tests.mra.cases import assert_matches, random_case

case = random_case({device!r}, torch.float32, padding="right")
{run}
assert_matches(case, results, case.expected())
print(*results, *(record.origin for record in hub_kernels.loaded()))
"""


@pytest.mark.cpu_only
def test_first_call_is_compiled(device):
    run = "results = case.results(torch.compile(hub_kernels.ops.mra_attention, fullgraph=True, backend='aot_eager'))"
    assert run_python("-c", SCRIPT.format(device=device, run=run)).startswith("out q k v")


@pytest.mark.gpu
def test_first_call_is_captured(device):
    run = "graph = torch.cuda.CUDAGraph()\nwith torch.cuda.graph(graph): results = {'out': case()}\ngraph.replay()"
    assert run_python("-c", SCRIPT.format(device=device, run=run)).startswith("out")


def test_real_attention_without_a_kernel():
    script = SCRIPT.format(device="cpu", run="results = case.results()")
    assert run_python("-c", script, HUB_KERNELS_DISABLE="1", HUB_KERNELS_STRICT="0") == "out q k v reference\n"


@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_lower_instruction_set(capability):
    files = [Path(__file__).with_name(f"test_{name}.py") for name in ("attention", "tile_ops")]
    keywords = "sizes or scattered or logits or passes_through or nan"
    assert " passed" in run_tests_with_capability(capability, files, keywords)
