"""What only a fresh process shows: the very first call, and the lower instruction sets."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent

PRELUDE = """
import torch
from hub_kernels import ops
from layers import assert_close, random_layer
"""


def run_python(*arguments, **variables):
    paths = [str(HERE.parents[1]), str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"HUB_KERNELS_STRICT": "1", "PYTHONPATH": os.pathsep.join(paths)} | variables
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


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
    if capability == "avx2" and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("needs AVX2")
    files = [str(HERE / name) for name in ("test_gates.py", "test_shapes.py")]
    options = ["-q", "-x", "-m", "not gpu", "-k", "not long_sums and not decode_limit and not equal_experts"]
    report = run_python("-m", "pytest", "-p", "no:cacheprovider", *options, *files, ATEN_CPU_CAPABILITY=capability)
    assert " passed" in report
