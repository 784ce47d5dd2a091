"""Swapping a model's layer norms."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from torch import nn
from torch.nn.utils import parametrize

import hub_kernels
from hub_kernels.integrations import layer_norm as adapter
from hub_kernels.integrations import switch

from ..harness import native_device
from ..rowwise.conftest import REFERENCES


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return native_device("rowwise", request, REFERENCES)


@pytest.fixture
def count_calls(monkeypatch):
    """Runs a module, and gives the number of calls of our op."""
    spy = mock.Mock(wraps=adapter.layer_norm)
    monkeypatch.setattr(adapter, "layer_norm", spy)

    def run(module, x=None):
        spy.reset_mock()
        module(torch.randn(2, 8) if x is None else x)
        return spy.call_count

    return run


def swapped(model):
    hub_kernels.enable(model, kernels=["rowwise"])
    return model


def randomised(model):
    torch.manual_seed(0)
    for module in model.modules():
        for parameter in module.parameters() if isinstance(module, nn.LayerNorm) else ():
            nn.init.normal_(parameter, 1, 0.3)
    return model


def bert():
    sizes = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return randomised(transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=50, **sizes))).eval()


def test_bert_trains_as_before(device, count_calls):
    stock, ids = bert().to(device), torch.arange(42, device=device).view(2, 21)
    ours = swapped(copy.deepcopy(stock))
    assert (count_calls(stock, ids), count_calls(ours, ids)) == (0, 6)
    results = []
    for model in (ours, stock):
        out = model(ids, labels=ids)
        results.append([out.logits, *torch.autograd.grad(out.loss, list(model.parameters()))])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"elementwise_affine": False}, {"eps": 0.3}], ids=str)
@pytest.mark.parametrize("shape", [(8,), (3, 8)], ids=str)
def test_every_form_of_layer(device, count_calls, shape, options):
    stock = randomised(nn.LayerNorm(shape, **options, device=device))
    ours, x = swapped(copy.deepcopy(stock)), torch.randn(5, 3, 8, device=device, requires_grad=True)
    assert count_calls(ours, x) == 1
    results = [[out := one(x), *torch.autograd.grad(out, [x, *one.parameters()], x.flip(0))] for one in (ours, stock)]
    torch.testing.assert_close(*results)
    with pytest.raises(RuntimeError, match="normalized_shape"):
        ours(x.mT)


def test_checkpoints_are_unchanged(tmp_path):
    model = bert()
    parameters, text = list(model.parameters()), repr(model)
    model.save_pretrained(tmp_path / "stock")
    swapped(model).save_pretrained(tmp_path / "ours")
    stock, ours = ({file.name: file.read_bytes() for file in (tmp_path / one).iterdir()} for one in ("stock", "ours"))
    assert stock == ours
    assert all(before is after for before, after in zip(parameters, model.parameters(), strict=True))
    assert repr(model) == text


def test_a_pickle_has_torchs_class_and_a_deep_copy_has_ours(count_calls):
    norm = randomised(nn.LayerNorm(8, eps=0.1))
    model, x = swapped(nn.Sequential(norm, norm)), torch.randn(2, 8)
    data = pickle.dumps(model)
    assert b"hub_kernels" not in data
    for twin, calls in ((pickle.loads(data), 0), (copy.deepcopy(model), 2)):
        assert count_calls(twin) == calls
        assert twin[0] is twin[1]
        assert twin[0].weight is not norm.weight
        torch.testing.assert_close(twin(x), model(x))


def test_subclasses_and_other_models_are_left_alone(count_calls):
    class Shifted(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x) + 1

    model, other = swapped(nn.Sequential(Shifted(8), nn.LayerNorm(8))), nn.LayerNorm(8)
    hub_kernels.enable(other)
    assert (type(model[0]), count_calls(model), count_calls(other)) == (Shifted, 1, 0)


def test_a_weight_that_wraps_its_data_keeps_torchs_code():
    class Packed(torch.Tensor):
        __tensor_flatten__ = None

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return 2 * result.as_subclass(torch.Tensor) if function is nn.functional.layer_norm else result

    norm, x = swapped(nn.LayerNorm(8)), torch.randn(3, 8)
    expected = 2 * norm(x)
    norm.weight = nn.Parameter(norm.weight.detach().as_subclass(Packed))
    torch.testing.assert_close(norm(x), expected)


def test_disable(count_calls):
    first, second = swapped(swapped(nn.LayerNorm(8))), swapped(nn.LayerNorm(8))
    third = copy.deepcopy(second)
    hub_kernels.disable(first)
    assert (type(first), count_calls(first), count_calls(second)) == (nn.LayerNorm, 0, 1)
    hub_kernels.disable()
    assert count_calls(second) == count_calls(third) == 0
    x = torch.randn(2, 8)
    assert torch.equal(torch.jit.script(first)(x), first(x))


def test_without_a_model_no_layer_norm_is_swapped(count_calls, everywhere):
    early = bert()
    hub_kernels.enable(kernels=["rowwise"])
    for model in (early, bert()):
        assert count_calls(model, torch.arange(8)[None]) == 0
        assert ("LayerNorm", 6, None, "not enabled: call enable(model, kernels=['rowwise'])") in hub_kernels.report(
            model
        )


def test_a_class_derived_after_the_swap(count_calls):
    norm = parametrize.register_parametrization(swapped(nn.LayerNorm(8)), "weight", nn.Tanh())
    assert count_calls(copy.deepcopy(norm)) == 1
    hub_kernels.disable(norm)
    assert count_calls(norm) == 0
    assert count_calls(swapped(norm)) == 1


def test_hooks_of_a_device_map(count_calls):
    norm = swapped(add_hook_to_module(nn.LayerNorm(8), ModelHook()))
    assert count_calls(norm) == 1
    hub_kernels.disable(norm)
    assert count_calls(norm) == 0
    remove_hook_from_module(swapped(norm))
    assert count_calls(norm) == 1
    hub_kernels.disable(norm)
    assert count_calls(norm) == 0


def test_tracing(device):
    torch.compiler.reset()
    model = swapped(randomised(nn.Sequential(nn.LayerNorm(8), nn.LayerNorm((3, 8))))).to(device)
    x = torch.randn(2, 3, 8, device=device)
    assert torch.equal(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(x), model(x))


def test_a_refusal_switches_nothing():
    with pytest.raises(ValueError, match="unknown"):
        hub_kernels.enable(kernels=["mra", "rowise"])
    assert not switch.is_on_everywhere("mra")
