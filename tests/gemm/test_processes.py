"""The lower instruction sets and the first call, each in a process of its own."""

from pathlib import Path

import pytest

from ..harness import run_python, run_tests_with_capability

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_lower_instruction_set(capability):
    files = [Path(__file__).with_name(f"test_{name}.py") for name in ("product", "loss", "step", "packed")]
    keywords = "sigmoid or infinities or 21-37-301 or logits or rounding"
    keywords = f"({keywords}) and not test_packed or unpack_every_code or test_packed and bfloat16 and (scales or nan)"
    assert " passed" in run_tests_with_capability(capability, files, keywords)


@pytest.mark.gpu
def test_first_call_is_captured(device):
    script = """
import torch
from tests.gemm.cases import random_classifier

classifier = random_classifier("cuda", torch.bfloat16, labels=5003)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    results = classifier.step(lr=0.25, seed=1)
graph.replay()
classifier.assert_right_step(results, lr=0.25)
print(*results)
"""
    assert run_python("-c", script).split() == ["loss", "x", "weight", "bias"]


@pytest.mark.cpu_only
def test_first_call_is_compiled(device):
    script = """
import torch, hub_kernels
from tests.gemm.cases import random_classifier

classifier = random_classifier("cpu", torch.bfloat16)
classifier.assert_right(classifier.results(torch.compile(hub_kernels.ops.linear_bce, fullgraph=True, backend="eager")))
print(*(record.name for record in hub_kernels.loaded()))
"""
    assert run_python("-c", script) == "gemm\n"
