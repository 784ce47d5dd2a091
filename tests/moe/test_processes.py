"""What only a fresh process shows: the very first call, and the lower instruction sets."""

from pathlib import Path

import pytest

from ..harness import run_python, run_tests_with_capability

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent

PRELUDE = """
import torch
from hub_kernels import ops
from tests.moe.layers import assert_close, random_layer
"""


def test_first_call_is_compiled(device):
    script = f"""{PRELUDE}
layer = random_layer({device!r}, torch.bfloat16)
results = layer.results(torch.compile(ops.moe_experts, fullgraph=True, backend="aot_eager"))
for name, expected in layer.expected().items():
    assert_close(results[name], expected, torch.bfloat16, name)
    print(name)
"""
    assert "up_proj" in run_python("-c", script)


@pytest.mark.gpu
def test_first_call_is_captured(device):
    script = f"""{PRELUDE}
layers = [random_layer("cuda", torch.bfloat16, tokens=tokens, experts=16) for tokens in (1, 50, 2000)]
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    outputs = [layer() for layer in layers]
graph.replay()
for layer, out in zip(layers, outputs):
    assert_close(out, layer.expected()["out"], torch.bfloat16)
    print(len(out))
"""
    assert run_python("-c", script).split() == ["1", "50", "2000"]


@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_lower_instruction_set(capability):
    files = [HERE / "test_gates.py", HERE / "test_shapes.py"]
    keywords = "not long_sums and not decode_limit and not equal_experts"
    assert " passed" in run_tests_with_capability(capability, files, keywords)
