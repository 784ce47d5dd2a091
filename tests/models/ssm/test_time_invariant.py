"""`LtiSSM` and `S5Layer`."""

import copy
from pathlib import Path

import pytest
import torch

from hub_kernels.models import LtiSSM, S5Layer

from ...harness import run_python
from .cases import assert_all_near, assert_near, golden, gradients

DTYPES = dict.fromkeys(("cpu", "cuda"), (torch.float32, torch.bfloat16))
VECTORS = Path(__file__).parents[2] / "ssm/vectors"
LAYERS = {
    "lti": lambda: LtiSSM(3, 10, 4),
    "s5": lambda: S5Layer(12, 10, blocks=2),
    "s5-bilinear": lambda: S5Layer(12, 7, conj_sym=False, discretization="bilinear"),
}
every_layer = pytest.mark.parametrize("kind", LAYERS)


def layer_and_signal(kind, device="cpu", length=23):
    torch.manual_seed(0)
    return LAYERS[kind]().to(device), torch.randn(2, length, 12).to(device)


def by_definition(layer, u):
    """One step after the other, from the parameters."""
    state, outputs = 0, []
    for token in u.unbind(1):
        if isinstance(layer, LtiSSM):
            token = token.unflatten(-1, (layer.heads, -1))
            state = layer.a * state + torch.einsum("hni,bhi->bhn", layer.b, token)
            y = torch.einsum("hnj,bhn->bhj", layer.c, state) + torch.einsum("hij,bhi->bhj", layer.d, token)
        else:
            poles, step = torch.complex(layer.Lambda_re, layer.Lambda_im), layer.log_step[:, 0].exp()
            zoh = layer.discretization == "zoh"
            a = (poles * step).exp() if zoh else (1 + poles * step / 2) / (1 - poles * step / 2)
            gain = (a - 1) / poles if zoh else step / (1 - poles * step / 2)
            state = a * state + gain * ((token + 0j) @ torch.view_as_complex(layer.B).T)
            y = (1 + layer.conj_sym) * (state @ torch.view_as_complex(layer.C).T).real + layer.D * token
        outputs.append(y.flatten(1))
    return torch.stack(outputs, 1)


def test_the_lti_vector(device, dtype):
    _, under = golden(VECTORS / "lti_real.safetensors")
    layer = LtiSSM.from_matrices(*(under("in.")[name].to(device) for name in "abcd"))
    u, y = (tensor.permute(2, 0, 1, 3).flatten(2) for tensor in (under("in.")["u"], under("out.")["y"]))
    assert_near(layer(u.to(device, dtype)), y, dtype)


@pytest.mark.parametrize("name", ["s5_zoh", "s5_bilinear_bidir"])
def test_the_s5_vectors(device, dtype, name):
    config, under = golden(VECTORS / f"{name}.safetensors")
    options = {key: config[key] for key in ("conj_sym", "bidirectional", "discretization")}
    layer = S5Layer(config["W"], config["N"], **options, device=device, dtype=dtype)
    layer.load_state_dict(under("param."))
    y = layer(under("in.")["u"].to(device, dtype))
    assert y.dtype == dtype
    assert_near(y, under("out.")["y"], dtype)


@every_layer
def test_gradients_through_pieces_and_steps(device, kind):
    layer, u = layer_and_signal(kind, device)
    wide = copy.deepcopy(layer).double()
    expected = by_definition(wide, u.double())
    first, state = layer(u[:, :20], return_state=True)
    second, state = layer.step(u[:, 20], state)
    y = torch.cat([first, second[:, None], layer(u[:, 21:], state)], 1)
    assert_near(y, expected)
    assert_near(layer.step(u[:, 0])[0], expected[:, 0])
    assert_all_near(gradients(layer, y.square().sum()), gradients(wide, expected.square().sum()))


@every_layer
def test_no_steps_leave_the_state_as_it_is(kind):
    layer, u = layer_and_signal(kind)
    _, state = layer(u, return_state=True)
    assert torch.equal(layer(u[:, :0], state, return_state=True)[1], state)
    assert torch.equal(layer(u[:, :0], return_state=True)[1], torch.zeros_like(state))


@every_layer
@pytest.mark.parametrize("value", [-30.0, 30.0])
def test_no_parameter_makes_the_system_unstable(kind, value):
    layer, u = layer_and_signal(kind, length=3000)
    (layer.a_raw if kind == "lti" else layer.Lambda_re).data.fill_(value)
    assert (layer.a.abs() < 1).all() if kind == "lti" else (layer.discretize()[0].abs() <= 1).all()
    assert layer(u).abs().max() < 1000


@pytest.mark.parametrize("kind", ["lti", "s5"])
def test_compiled_and_under_autocast(device, kind):
    layer, u = layer_and_signal(kind, device)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_all_near(gradients(layer, compiled(u).square().sum()), gradients(layer, layer(u).square().sum()))
    with torch.autocast(device, torch.bfloat16):
        y = layer(u)
    assert y.dtype == torch.bfloat16
    assert_near(y, layer(u), torch.bfloat16)


def test_s5_starts_from_the_poles_of_hippo():
    layer = S5Layer(4, 8, blocks=2)
    scale = (2 * torch.arange(8.0) + 1).sqrt()
    legs = -torch.outer(scale, scale).tril() + torch.arange(8.0).diag()
    poles = torch.linalg.eigvals(legs + torch.outer(scale, scale) / 2)
    assert_near(torch.complex(layer.Lambda_re, layer.Lambda_im), poles[poles.imag.argsort()][:4].repeat(2))


def test_a_doubled_step_equals_each_sample_held_twice():
    layer, u = layer_and_signal("s5")
    assert_near(layer(u, step_scale=2), layer(u.repeat_interleave(2, 1))[:, 1::2])


def test_misuse_is_refused():
    u, ones = torch.zeros(2, 5, 12), torch.ones(1, 2, 2)
    for call, message in [
        (lambda: LtiSSM(3, 10, 5)(u), r"\[batch, steps, 15\], got \[2, 5, 12\]"),
        (lambda: LtiSSM(3, 10, 4).step(u), r"\[batch, 12\]"),
        (lambda: LtiSSM(0, 10, 4), "heads"),
        (lambda: LtiSSM.from_matrices(2 * ones[0, :1], ones, ones, ones), "stable"),
        (lambda: LtiSSM.from_matrices(ones, ones, ones, ones), "expected a "),
        (lambda: S5Layer(12, 4)(u.long()), "floating-point"),
        (lambda: S5Layer(12, 4, bidirectional=True).step(u[:, 0]), "bidirectional"),
        (lambda: S5Layer(12, 4, discretization="euler"), "euler"),
        (lambda: S5Layer(12, 4, blocks=3), "blocks"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


@pytest.mark.slow
def test_the_layers_need_no_transformers():
    code = "import sys; from hub_kernels.models import LtiSSM, S5Layer; print('transformers' in sys.modules)"
    assert run_python("-c", code).strip() == "False"
