"""PEFT's LoRA on linear layers, against PEFT's own code."""

import copy
from functools import partial
from unittest import mock

import peft
import pytest
import torch
from peft.tuners.lora import layer as peft_layers
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import hub_kernels
from hub_kernels.integrations.compat import set_checkpointing
from hub_kernels.integrations.lora import linear

from .compare import assert_as_good_as, error, results
from .families import tiny_lm, tokens

PLACES = [
    pytest.param("cpu", torch.float32, id="cpu-float32"),
    pytest.param("cpu", torch.bfloat16, id="cpu-bfloat16"),
    pytest.param("cuda", torch.bfloat16, id="cuda-bfloat16", marks=pytest.mark.gpu),
]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def fused(monkeypatch):
    hub_kernels.enable(adapted(), kernels="gemm")  # The probe calls the product too.
    monkeypatch.setattr(linear.linear, "IS_BFLOAT16_QUICK", True)
    spy = mock.Mock(wraps=linear.lora_linear)
    monkeypatch.setattr(linear, "lora_linear", spy)
    return spy


def config(**options):
    return peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": ["0"], "init_lora_weights": False} | options)


def adapted(device="cpu", dtype=torch.float32, *, bias=True, wide=True, **options):
    torch.manual_seed(0)
    base = nn.Sequential(nn.Linear(40, 23, bias=bias)).to(device, dtype)
    return peft.get_peft_model(base, config(**options), autocast_adapter_dtype=wide)


def switched(stock):
    ours = copy.deepcopy(stock)
    hub_kernels.enable(ours, kernels="gemm")
    return ours


def layer_of(model):
    return model.base_model.model[0]


def inputs(device="cpu", dtype=torch.float32, shape=(2, 9, 40)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(device, dtype)


def step(model, x, call=lambda layer, x: layer(x)):
    torch.manual_seed(2)
    x = x.detach().requires_grad_()
    return results(model, call(layer_of(model), x), x=x)


def assert_close(got, expected, bound=1e-5):
    assert got.keys() == expected.keys()
    for name, one in expected.items():
        assert one.any() and got[name].dtype == one.dtype and error(got[name], one) <= bound, name


def reasons(model):
    return " ".join(row.reason for row in hub_kernels.report(model))


@pytest.mark.parametrize(("device", "dtype"), PLACES)
@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_results_and_gradients_match_float64(device, dtype, wide, bias, fused):
    stock, x = adapted(device, dtype, bias=bias, wide=wide, use_rslora=True), inputs(device, dtype)
    ours = switched(stock)
    got = step(ours, x)
    assert fused.call_count == 1
    assert hub_kernels.report(ours) == [("Linear", 1, "gemm", "")]
    assert_as_good_as(got, step(stock, x), step(copy.deepcopy(stock).double(), x.double()))
    with torch.no_grad():
        assert torch.equal(ours(x), got["output"])


@pytest.mark.parametrize("shape", [(40,), (7, 40), (0, 40), (2, 0, 40), (2, 3, 4, 40)])
def test_any_number_of_dimensions(shape, fused):
    stock, x = adapted(), inputs(shape=shape)
    torch.testing.assert_close(step(switched(stock), x), step(stock, x))
    assert fused.called


@pytest.mark.parametrize(("device", "dtype"), PLACES)
@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.transpose(0, 1), lambda x: x[:, ::2]])
def test_dropout_draws_the_same_numbers(device, dtype, wide, view, fused):
    stock, x = adapted(device, dtype, wide=wide, lora_dropout=0.4), view(inputs(device, dtype, (4, 64, 40)))
    ours = switched(stock)
    got, after = step(ours, x), torch.rand(4, device=device)
    assert_close(got, step(stock, x), 1e-5 if dtype == torch.float32 else 1e-2)
    assert torch.equal(after, torch.rand(4, device=device))
    assert_close(step(ours.eval(), x), step(stock.eval(), x), 1e-5 if dtype == torch.float32 else 1e-2)
    assert fused.call_count == 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, weights, dtype, fused):
    stock, x = adapted(device, weights, lora_dropout=0.25), inputs(device)
    call = torch.autocast(device, dtype)(lambda layer, x: layer(x))
    assert_close(step(switched(stock), x, call), step(stock, x, call), 1e-2)
    assert fused.called


def test_autocast_around_the_backward_pass_alone(fused):
    def gradient(model):
        x = inputs().requires_grad_()
        out = model(x)
        with torch.autocast("cpu"):
            return results(model, out, x=x)

    stock = adapted()
    assert_close(gradient(switched(stock)), gradient(stock), 1e-2)
    assert fused.called


SELECTIVE = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default, torch.ops.aten.addmm.default])
CALLS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "checkpointed": partial(checkpoint, use_reentrant=False),
    "selective": partial(checkpoint, use_reentrant=False, context_fn=SELECTIVE),
    "changed in place": lambda layer, x: layer(x).mul_(3),
    "second derivative": lambda layer, x: sum(
        one.square().sum()
        for one in torch.autograd.grad(layer(x).sin().sum(), [x, *layer.parameters()], create_graph=True)
    ),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("bias", [False, True])
def test_ways_to_differentiate_with_a_trainable_base(name, bias, fused):
    stock = adapted(bias=bias, lora_dropout=0.25).requires_grad_()
    assert_close(step(switched(stock), inputs(), CALLS[name]), step(stock, inputs(), CALLS[name]))
    assert fused.called


def test_batches_of_gradients(fused):
    stock, x = adapted(), inputs(shape=(2, 40))
    jacobian = partial(torch.autograd.functional.jacobian, inputs=x, vectorize=True)
    torch.testing.assert_close(jacobian(switched(stock)), jacobian(stock))
    assert fused.called


def _hook(path):
    return lambda model: layer_of(model).get_submodule(path).register_forward_hook(lambda _, args, out: out * 2)


def _second_adapter(model):
    torch.manual_seed(3)
    model.add_adapter("other", config(r=2))
    model.base_model.set_adapter(["default", "other"])


CHANGES = {
    "hooked base": (_hook("base_layer"), "hooks"),
    "hooked A": (_hook("lora_A.default"), "hooks"),
    "hooked B": (_hook("lora_B.default"), "hooks"),
    "hooked dropout": (_hook("lora_dropout.default"), "hooks"),
    "parametrized": (lambda model: nn.utils.parametrizations.weight_norm(layer_of(model).base_layer), "hooks"),
    "merged": (lambda model: model.merge_adapter(), "merged"),
    "disabled": (lambda model: model.disable_adapter_layers(), "disabled"),
    "two adapters": (_second_adapter, "several"),
    "frozen A": (lambda model: layer_of(model).lora_A.requires_grad_(False), "frozen"),
    "all dropped": (lambda model: layer_of(model).lora_dropout.update({"default": nn.Dropout(1.0)}), "dropout"),
    "scale as a tensor": (lambda model: layer_of(model).scaling.update(default=torch.tensor(2.0)), "variant"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_changes_after_enable_runs_pefts_code(name, fused):
    (change, word), stock = CHANGES[name], adapted()
    ours = switched(stock)
    change(stock), change(ours)
    torch.testing.assert_close(step(ours, inputs()), step(stock, inputs()), rtol=0, atol=0)
    assert not fused.called and word in reasons(ours)


@pytest.mark.filterwarnings("ignore:enable switched no layer")
@pytest.mark.parametrize(
    ("dtype", "options", "word"),
    [
        (torch.float32, {"use_dora": True}, "DoRA"),
        (torch.float32, {"lora_bias": True}, "bias"),
        (torch.float16, {}, "range"),
        (torch.bfloat16, {}, "are slow"),
    ],
)
def test_other_kinds_run_pefts_code(dtype, options, word, fused, monkeypatch):
    monkeypatch.setattr(linear.linear, "IS_BFLOAT16_QUICK", False)
    stock, x = adapted("cpu", dtype, **options), inputs("cpu", dtype)
    ours = switched(stock)
    assert_close(step(ours, x), step(stock, x), 0)
    assert not fused.called and word in reasons(ours)


@pytest.mark.parametrize(
    ("call", "word"),
    [
        (lambda layer, x: layer(x, adapter_names=["default", "__base__"]), "mixes"),
        (lambda layer, x: torch.compile(layer, backend="eager", fullgraph=True)(x), "compiled"),
        (lambda layer, x: torch.func.jvp(layer, (x,), (x,))[1], "torch.func"),
    ],
)
def test_other_calls_run_pefts_code(call, word, fused):
    stock = adapted()
    ours = switched(stock)
    assert_close(step(ours, inputs(), call), step(stock, inputs(), call), 0)
    assert not fused.called and word in reasons(ours)


def test_switching_to_another_adapter(fused):
    stock = adapted()
    ours = switched(stock)
    for model in (stock, ours):
        _second_adapter(model)
        model.set_adapter("other")
    assert_close(step(ours, inputs()), step(stock, inputs()))
    assert fused.called


@pytest.mark.filterwarnings("ignore:enable switched no layer")
def test_a_peft_that_computes_something_else_keeps_its_code(monkeypatch, fused):
    monkeypatch.setattr(linear, "_verdicts", {})
    monkeypatch.setattr(peft_layers.Linear, "_cast_input_dtype", lambda self, x, dtype: 2 * x)
    assert "computes something else" in reasons(switched(adapted()))


def test_a_whole_model_trains_alike_and_needs_no_build(everywhere, fused):
    def run(model):
        torch.manual_seed(2)
        return results(model, model(tokens()).logits)

    stock = peft.get_peft_model(tiny_lm(), config(target_modules=["q_proj", "o_proj"], lora_dropout=0.1)).train()
    set_checkpointing(stock, on=True)
    expected = run(stock)
    hub_kernels.enable(kernels="gemm")
    assert_close(run(stock), expected)
    assert fused.call_count == 8
    assert stock.base_model.model.eval()._kernel_slot.kernels_of_model() == []
