"""Every activation, gating and bias, at sizes for decoding and for training."""

import math

import pytest
import torch
import torch.nn.functional as F

from hub_kernels import ops

from ..harness import poisoned_memory
from .layers import FUNCTIONS, assert_all_close, check, clamped_gate, oracle, oracle_gate, random_layer

GATINGS = {"halves": {}, "interleaved": {"interleaved": True}, "ungated": {"gated": False}}
SIZES = {
    "decode": {"tokens": 2, "experts": 16, "top_k": 4, "hidden": 72, "inner": 88},
    "batch": {"tokens": 45, "experts": 3, "top_k": 2, "hidden": 72, "inner": 88},
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("gating", GATINGS)
@pytest.mark.parametrize("activation", FUNCTIONS)
def test_named_activation(device, dtype, activation, gating, size):
    check(random_layer(device, dtype, activation=activation, **GATINGS[gating], **SIZES[size]))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("gating", GATINGS)
def test_biases_in_every_layout(device, dtype, gating, transposed, size):
    check(random_layer(device, dtype, bias=True, transposed=transposed, **GATINGS[gating], **SIZES[size]))


@pytest.mark.parametrize("missing", ["up_bias", "down_bias"])
def test_one_bias(device, dtype, missing):
    layer = random_layer(device, dtype, bias=True)
    del layer.tensors[missing]
    check(layer)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("form", [{}, {"alpha": 1.702, "up_offset": 1.0}, {"clamp_output": True}], ids=str)
def test_clamped_gate(device, dtype, form, interleaved, size):
    gate = clamped_gate(dtype, 1.0, **form)
    check(random_layer(device, dtype, activation=gate, interleaved=interleaved, bias=True, **SIZES[size]))


@pytest.mark.parametrize("clamp_output", [False, True])
def test_gate_clamped_at_ten_with_pre_activations_of_fifty(device, dtype, clamp_output):
    layer = random_layer(device, dtype, activation=clamped_gate(dtype, 10, clamp_output=clamp_output), **SIZES["batch"])
    layer.tensors["hidden"] *= 16
    assert (layer.tensors["hidden"] @ layer.tensors["up_proj"][0].T).max() > 50
    check(layer)


def test_gradient_at_a_clamps_limit_is_torchs(device, dtype):
    """The projections are identities, so the gate sees the inputs themselves."""
    pre = torch.tensor([[2, 1, 1, 3, 2, 1, 1, 1, 1, 2, -2, 1, 2, 3, -3, 1]], device=device, dtype=dtype)
    ours, exact = pre.clone().requires_grad_(), pre.double().requires_grad_()
    eye, ids = torch.eye(16, device=device, dtype=dtype)[None], pre.new_zeros(1, 1, dtype=torch.int64)
    out = ops.moe_experts(ours, eye, eye[..., :8].contiguous(), ids, pre.new_ones(1, 1), activation=ops.ClampedGate(2))
    out.sum().backward()
    (F.silu(exact[:, :8].clamp(max=2)) * exact[:, 8:].clamp(-2, 2)).sum().backward()
    torch.testing.assert_close(ours.grad, exact.grad.to(dtype))


@pytest.mark.parametrize("activation", FUNCTIONS)
def test_activation_point_by_point(device, dtype, activation):
    """With identity weights the layer is the activation itself, far into both tails."""
    points = torch.cat([torch.linspace(-12, 12, 1016), torch.tensor([-200, -100, -88, -30, 0, 30, 100, 200])])
    x = points.view(-1, 8).to(device, dtype)
    layer = random_layer(device, dtype, tokens=len(x), hidden=8, inner=8, experts=1, top_k=1, gated=False)
    eye = torch.eye(8, device=device, dtype=dtype)[None]
    layer.tensors = {"hidden": x, "up_proj": eye, "down_proj": eye, "top_k_weights": torch.ones_like(x[:, :1])}
    layer.options["activation"] = activation
    layer.grad_out = torch.ones_like(x)
    got = layer.results(trainable=["hidden"])

    wide = x.double().requires_grad_()
    expected = oracle_gate(wide, activation, False, False)
    step = max(torch.finfo(dtype).eps, 2e-6)
    torch.testing.assert_close(got["out"].double(), expected, rtol=step, atol=step)
    torch.testing.assert_close(
        got["hidden"].double(), torch.autograd.grad(expected.sum(), wide)[0], rtol=step, atol=step
    )


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("activation", [*FUNCTIONS, "clamped input", "clamped output"])
def test_nan_stays_in_its_token(device, dtype, activation, size):
    gated = activation not in FUNCTIONS
    if gated:
        activation = clamped_gate(dtype, 1.0, clamp_output=activation == "clamped output")
    layer = random_layer(device, dtype, activation=activation, gated=gated, **SIZES[size])
    clean = layer()
    layer.tensors["hidden"][0, 3] = math.nan
    out = layer()
    assert out[0].isnan().all()
    assert torch.equal(out[1:], clean[1:])


def softsign_gate(pre):
    gate, up = pre.float().chunk(2, dim=1) if pre.element_size() == 2 else pre.chunk(2, dim=1)
    return F.softsign(gate) * up


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("function", "gated"), [(softsign_gate, True), (F.mish, False)])
def test_function(device, dtype, function, gated, size):
    check(random_layer(device, dtype, activation=function, gated=gated, bias=True, **SIZES[size]))


def test_function_with_its_own_parameter(device, dtype):
    def with_scale(experts):
        return lambda scale, **arguments: experts(activation=lambda pre: softsign_gate(pre) * scale, **arguments)

    layer = random_layer(device, dtype)
    layer.ids[::3, 0] = -1  # leaves rows that no kernel writes
    layer.tensors["scale"] = torch.linspace(0.5, 1.5, 24, device=device)
    wide = {name: tensor.double() for name, tensor in layer.tensors.items()}
    with poisoned_memory():
        results = layer.results(with_scale(ops.moe_experts))
    layer.tensors = wide
    assert_all_close(results, layer.results(with_scale(oracle)), dtype)
