"""Offsets past 2^31 elements."""

import dataclasses

import pytest
import torch

from hub_kernels import ops

from .layers import Layer, assert_all_close, assert_close, check, random_layer

pytestmark = pytest.mark.slow


@pytest.fixture
def normal(device):
    """Makes random bf16 tensors on a GPU that has room for these tests."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of free GPU memory")
    generator = torch.Generator(device).manual_seed(0)
    return lambda *shape, std=1.0: torch.empty(shape, device=device, dtype=torch.bfloat16).normal_(
        0, std, generator=generator
    )


def huge_layer(normal, ids, experts, hidden, inner):
    tensors = {
        "hidden": normal(len(ids), hidden),
        "up_proj": normal(experts, 2 * inner, hidden, std=hidden**-0.5),
        "down_proj": normal(experts, hidden, inner, std=inner**-0.5),
        "top_k_weights": normal(*ids.shape),
    }
    return Layer(tensors, ids.cuda(), normal(len(ids), hidden), {})


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 300])
def test_last_of_512_wide_experts(normal, tokens):
    used = torch.tensor([0, 255, 256, 511], device="cuda")
    choices = torch.arange(2 * tokens, device="cuda").view(tokens, 2) % len(used)
    layer = huge_layer(normal, used[choices], experts=512, hidden=4096, inner=1024)

    def of_used(tensors):
        return {name: tensor[used] if name.endswith("_proj") else tensor for name, tensor in tensors.items()}

    expected = dataclasses.replace(layer, tensors=of_used(layer.tensors), ids=choices).expected()
    assert_close(layer(), expected["out"], torch.bfloat16)
    results = layer.results()
    assert_all_close(of_used(results), expected, torch.bfloat16)
    assert not results["up_proj"][510].any()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "hidden", "inner"),
    [(56_000, 7168, 64), (56_000, 64, 5120), (2_200_000, 16, 8)],
    ids=["wide hidden", "wide inner", "over 65535 tiles"],
)
def test_last_of_many_tokens(normal, tokens, hidden, inner):
    """The last expert serves only the last tokens, so those alone give its gradients."""
    experts, tail = 16, 100
    ids = torch.randint(experts - 1, (tokens, 8), generator=torch.Generator().manual_seed(0))
    ids[-tail:, -1] = experts - 1
    layer = huge_layer(normal, ids, experts, hidden, inner)

    def of_tail(tensors):
        return {name: tensor[-1:] if name.endswith("_proj") else tensor[-tail:] for name, tensor in tensors.items()}

    tensors = layer.tensors | {name: layer.tensors[name][-tail:] for name in ("hidden", "top_k_weights")}
    expected = of_tail(Layer(tensors, layer.ids[-tail:], layer.grad_out[-tail:], {}).expected())
    assert_close(layer()[-tail:], expected["out"], torch.bfloat16)
    assert_all_close(of_tail(layer.results()), expected, torch.bfloat16)


@pytest.mark.gpu
def test_transpose_of_512_wide_experts(normal):
    weight = normal(512, 2048, 4096)
    out = ops.transpose_experts(weight)
    for expert in (0, 255, 256, 511):
        assert torch.equal(out[expert], weight[expert].T)


@pytest.mark.parametrize("tokens", [1, 24])
@pytest.mark.parametrize("far_axis", [0, 1], ids=["experts", "rows"])
def test_small_weights_spread_over_a_huge_buffer(device, far_axis, tokens):
    """On the CPU, only the pages that the view touches take memory."""
    layer = random_layer(device, torch.bfloat16, tokens=tokens, experts=4)
    weight = layer.tensors["up_proj"]
    far = (2**31 // (weight.shape[far_axis] - 1) // 8 + 8) * 8
    strides = (far, 40, 1) if far_axis == 0 else (40, far, 1)
    layer.tensors["up_proj"] = torch.empty_strided(weight.shape, strides, dtype=weight.dtype, device=device).copy_(
        weight
    )
    layer.ids[:, 0] = 3
    check(layer)
