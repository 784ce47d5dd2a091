"""The plain PyTorch version, in both of its layouts, and the calls that fall back to it."""

import math

import pytest
import torch

import hub_kernels

from .layers import FUNCTIONS, assert_all_close, assert_close, check, clamped_gate, random_layer

CASES = {
    **{name: {"activation": name} for name in FUNCTIONS},
    "clamped input": {"activation": clamped_gate(torch.float64, 1.0, alpha=1.7, up_offset=1.0), "interleaved": True},
    "clamped output": {"activation": clamped_gate(torch.float64, 1.0, clamp_output=True)},
    "function": {"activation": torch.tanh, "gated": False},
    "ungated": {"gated": False, "transposed": True},
    "odd": {"hidden": 36, "inner": 21},
    "decode": {"tokens": 1, "experts": 16, "top_k": 4},
    "empty experts": {"counts": [5, 0, 37, 0, 1]},
    "most padding": {"counts": [11, 11, 11, 11, 6]},
    "one busy expert": {"counts": [0, 0, 50]},
    "no tokens": {"tokens": 0},
}


@pytest.fixture(params=[False, True], ids=["groups", "blocks"])
def reference(request, monkeypatch):
    module = hub_kernels.get_kernel("moe", device="cpu").reference
    if request.param:
        monkeypatch.setattr(module, "read_values", lambda tensor: None)
    return module.moe_experts


@pytest.mark.parametrize("case", CASES)
def test_reference(reference, case):
    layer = random_layer("cpu", torch.float64, bias=True, **CASES[case])
    assert_all_close(layer.results(reference), layer.expected(), torch.float64)


def test_reference_skips_bad_ids(reference):
    layer = random_layer("cpu", torch.float64, bias=True)
    layer.ids[:4, 0] = torch.tensor([-1, 5, 2**32, -(2**63)])
    layer.ids[4] = 5
    layer.tensors["top_k_weights"][4] = layer.tensors["hidden"][4] = math.nan
    assert_all_close(layer.results(reference), layer.expected(), torch.float64)


def test_other_dtypes_fall_back_and_say_so(device, fallbacks):
    for foreign in (torch.float64, torch.float16 if device == "cpu" else torch.float32):
        fallbacks.clear()
        check(random_layer(device, foreign, bias=True))
        assert f"got {foreign}; cast the model" in fallbacks[0]


def test_the_fallback_compiles(device, fallbacks):
    torch.compiler.reset()
    layer = random_layer(device, torch.float64, bias=True)
    compiled = torch.compile(hub_kernels.ops.moe_experts, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_close(layer(compiled), layer.expected()["out"], torch.float64)
    assert fallbacks


@pytest.mark.gpu
def test_cpu_tensors_given_to_the_cuda_build(kernel, fallbacks):
    layer = random_layer("cpu", torch.float32)
    assert_all_close(layer.results(kernel.moe_experts), layer.expected(), torch.float32)
    assert "this build is for cuda tensors, got cpu" in fallbacks[0]


def test_meta_tensors(kernel, fallbacks):
    out = random_layer("meta", torch.bfloat16)(kernel.moe_experts)
    assert (out.shape, out.dtype, out.device.type) == ((24, 40), torch.bfloat16, "meta")
