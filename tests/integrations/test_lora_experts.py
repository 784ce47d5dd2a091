"""PEFT's `target_parameters` on experts, against PEFT's own code on transformers' eager experts."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import torch
from peft.tuners.lora.layer import ParamWrapper

import hub_kernels
from hub_kernels.integrations.compat import set_checkpointing
from hub_kernels.integrations.lora import terms
from hub_kernels.integrations.moe import forward
from hub_kernels.ops import Weight

from ..harness import HUNG_SECONDS
from .compare import assert_as_good_as, eager_copy, error, layer_inputs, layer_results, results
from .families import experts_of, tiny_lm, tiny_model, tokens

BOTH = ["experts.gate_up_proj", "experts.up_proj", "experts.down_proj"]


@pytest.fixture
def ranks(monkeypatch):
    """Gives, for each call of the op so far, the ranks of its two weights."""
    monkeypatch.setattr(forward, "moe_experts", spy := mock.Mock(wraps=forward.moe_experts))
    return lambda: [
        tuple(one.lora_a.shape[1] if isinstance(one, Weight) else 0 for one in call.args[1:3])
        for call in spy.call_args_list
    ]


def config(**options):
    defaults = {"r": 3, "lora_alpha": 5, "target_modules": [], "target_parameters": BOTH, "init_lora_weights": False}
    return peft.LoraConfig(**defaults | options)


def adapted(model=None, *, wide=True, **options):
    model = tiny_lm(num_hidden_layers=1) if model is None else model
    torch.manual_seed(0)
    return peft.get_peft_model(model, config(**options), autocast_adapter_dtype=wide)


def pair(model):
    stock = eager_copy(model)
    hub_kernels.enable(model, kernels="moe")
    return model, stock


def wrapper_of(model):
    return next(one for one in model.modules() if isinstance(one, ParamWrapper))


def step(model):
    return copy.deepcopy(results(model, model(input_ids=tokens(), use_cache=False).logits))


def assert_alike(ours, stock):
    assert_close(step(ours), step(stock))


def assert_close(got, expected):
    assert got.keys() == expected.keys()
    for name, one in expected.items():
        assert one.any() and error(got[name], one) < 2e-5, name


def reasons(model):
    return " ".join(row.reason for row in hub_kernels.report(model) if row.layer == "ParamWrapper")


LAYOUTS = {
    "oblong": lambda: tiny_lm(num_hidden_layers=1),
    "square up": lambda: tiny_lm(num_hidden_layers=1, moe_intermediate_size=32),
    "square down": lambda: tiny_lm(num_hidden_layers=1, moe_intermediate_size=64),
    "transposed and interleaved": lambda: tiny_model("gpt_oss"),
    "without a gate": lambda: tiny_model("nemotron_h"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("wide", [False, True])
def test_a_layer_matches_float64(layout, wide, target, ranks):
    ours, stock = pair(adapted(LAYOUTS[layout]().to(*target), wide=wide, use_rslora=True))
    hidden, index, weights = layer_inputs(experts_of(ours)[0])
    got = layer_results(wrapper_of(ours), hidden, index, weights)
    eager = copy.deepcopy(layer_results(wrapper_of(stock), hidden, index, weights))
    assert_as_good_as(got, eager, layer_results(wrapper_of(stock).double(), hidden.double(), index, weights.double()))
    assert ranks() == [(3, 3)] and sum("lora_" in name for name in got) == 4
    assert [row.kernel for row in hub_kernels.report(ours) if row.layer == "ParamWrapper"] == ["moe"]


def test_square_transposed_experts(ranks):
    model = tiny_model("gpt_oss")
    for experts in experts_of(model):
        experts.gate_up_proj.data, experts.gate_up_proj_bias.data = torch.randn(6, 64, 64) / 8, torch.randn(6, 64)
        experts.down_proj.data = torch.randn(6, 32, 64) / 8
    inputs = layer_inputs(experts_of(model)[0])
    assert_close(*(layer_results(wrapper_of(one), *inputs) for one in pair(adapted(model))))
    assert ranks() == [(3, 3)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"target_parameters": BOTH[:1]}, (3, 0)),
        ({"target_parameters": BOTH[2:]}, (0, 3)),
        ({"rank_pattern": {"down_proj": 1}, "alpha_pattern": {"gate_up_proj": 11}}, (3, 1)),
        ({"rank_pattern": {"down_proj": 257, "gate_up_proj": 256}}, (256, 0)),
        ({"rank_pattern": {"down_proj": 256, "gate_up_proj": 257}}, (0, 256)),
        ({"target_parameters": [*BOTH, "mlp.gate.weight"], "target_modules": ["q_proj"]}, (3, 3)),
    ],
)
def test_targets_and_ranks(options, expected, ranks):
    ours, stock = pair(adapted(**options))
    assert_alike(ours, stock)
    assert ranks() == [expected]
    assert ("above 256" in reasons(ours)) == (256 in expected)


def test_the_op_gets_views_and_no_weight_is_formed(monkeypatch, everywhere):
    hub_kernels.enable()
    model = adapted()
    hub_kernels.report(model)  # The probe forms small ones.
    monkeypatch.setattr(torch.nn.utils.parametrize, "register_parametrization", None)
    monkeypatch.setattr(forward, "moe_experts", spy := mock.Mock(wraps=forward.moe_experts))
    step(model)
    addresses = {one.data_ptr() for one in model.parameters()}
    assert all(tensor.data_ptr() in addresses for weight in spy.call_args.args[1:3] for tensor in weight[:3])


def test_several_adapters_switching_disabling_and_merging(ranks):
    models = pair(adapted())
    for model in models:
        torch.manual_seed(1)
        model.add_adapter("other", config(r=2, lora_alpha=7))
    for names, rank in ((["default", "other"], 5), (["other"], 2), (["default"], 3)):
        for model in models:
            model.base_model.set_adapter(names)
        assert_alike(*models)
        assert ranks()[-1] == (rank, rank)

    def logits():
        got, expected = (model(tokens()).logits for model in models)
        assert error(got, expected) < 1e-5
        return got

    with torch.no_grad():
        unmerged = logits()
        with models[0].disable_adapter(), models[1].disable_adapter():
            assert error(logits(), unmerged) > 0.01
        for model in models:
            model.merge_adapter()
        assert error(logits(), unmerged) < 1e-5 and ranks()[-2:] == [(0, 0), (0, 0)]
        for model in models:
            model.unmerge_adapter()
        assert error(logits(), unmerged) < 1e-5 and ranks()[-1] == (3, 3)
        assert error(models[0].merge_and_unload()(tokens()).logits, unmerged) < 1e-5


def test_checkpointing_with_trainable_experts(ranks):
    ours, stock = pair(adapted().train())
    set_checkpointing(ours, on=True)
    for model in (ours, stock):
        experts_of(model)[0].requires_grad_()
    assert_alike(ours, stock)
    assert ranks() == [(3, 3)] * 2


def test_autocast_and_generation(target, ranks):
    device = target[0]
    ours, stock = pair(adapted(tiny_lm(num_hidden_layers=1, num_experts_per_tok=6).to(*target)))
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    with torch.autocast(device, torch.bfloat16):
        got = ours.generate(tokens(1, 5, device), **options)
    expected = stock.double()(got.sequences[:, :-1]).logits[0, 4:]
    assert error(torch.cat(got.logits), expected) < 0.03 and ranks() == [(3, 3)] * 3


def test_hooks_on_the_experts_and_on_the_wrappers_run(ranks):
    models = pair(adapted())
    for model in models:
        experts_of(model)[0].register_forward_pre_hook(lambda _, args: (args[0] * 0.5, *args[1:]))
        for module in (experts_of(model)[0], wrapper_of(model), wrapper_of(model).base_layer):
            module.register_forward_hook(lambda _, args, out: out * 1.5)
    assert_alike(*models)
    assert ranks() == [(3, 3)]


def _reads_weights(experts, hidden, index, weights):
    return hidden @ experts.gate_up_proj[0, :24].T @ experts.down_proj[0].T


def _replace_forward(experts):
    experts.forward = _reads_weights.__get__(experts)


def _subclass(experts):
    def both(self, *args):
        return base.forward(self, *args) + _reads_weights(self, *args)

    base = type(experts)
    experts.__class__ = type("Derived", (base,), {"forward": both})


def _lead_elsewhere(experts):
    def rename(name):
        return lambda *_: setattr(experts.config, "_experts_implementation", name)

    experts.register_forward_hook(rename(experts.config._experts_implementation))
    experts.register_forward_pre_hook(rename("eager"))


@pytest.mark.parametrize(
    ("change", "word"),
    [
        (_replace_forward, "replaced"),
        (_subclass, "of their own"),
        (_lead_elsewhere, "don't run on the kernel"),
        (lambda experts: setattr(experts.config, "_experts_implementation", "eager"), "don't run on the kernel"),
    ],
)
def test_experts_that_run_other_code_still_get_the_adapter(change, word, ranks):
    ours, stock = pair(adapted())
    for model in (ours, stock):
        change(experts_of(model)[0])
    if change is _subclass:
        hub_kernels.enable(ours, kernels="moe")
    assert_alike(ours, stock)
    assert set(ranks()) <= {(0, 0)} and word in reasons(ours)


def test_an_older_kernel_runs_pefts_code(monkeypatch, ranks):
    monkeypatch.setattr(terms, "kernel_for", lambda name, device: SimpleNamespace())
    ours, stock = pair(adapted())
    assert_alike(ours, stock)
    assert ranks() == [(0, 0)] and "too old" in reasons(ours)


def test_a_peft_with_another_layout_keeps_its_code(monkeypatch):
    monkeypatch.setattr(terms, "_orders", {})
    original = ParamWrapper.get_delta_weight
    monkeypatch.setattr(ParamWrapper, "get_delta_weight", lambda self, name: original(self, name).flip(0))
    assert "computes something else" in reasons(pair(adapted())[0])


def test_a_failed_call_leaves_no_adapter_behind():
    ours, stock = pair(adapted())
    inputs = layer_inputs(experts_of(ours)[0])
    with pytest.raises(ValueError):
        wrapper_of(ours)(inputs[0][:, :5], *inputs[1:])
    torch.testing.assert_close(experts_of(ours)[0](*inputs), experts_of(stock)[0](*inputs))


def test_another_thread_calls_the_bare_experts():
    ours, stock = pair(adapted())
    experts, barrier = experts_of(ours)[0], Barrier(2, timeout=HUNG_SECONDS)
    inputs = layer_inputs(experts)

    def meet(*_):
        barrier.wait()

    experts.register_forward_pre_hook(meet)
    experts.register_forward_hook(meet)
    with ThreadPoolExecutor(2) as pool:
        got = list(pool.map(lambda call: call(*inputs), [wrapper_of(ours), experts]))
    torch.testing.assert_close(got, [wrapper_of(stock)(*inputs), experts_of(stock)[0](*inputs)])


def test_a_layer_compiles_into_one_graph():
    torch.compiler.reset()
    ours, stock = pair(adapted())
    inputs, compiled = (
        layer_inputs(experts_of(ours)[0]),
        torch.compile(wrapper_of(ours), fullgraph=True, backend="aot_eager"),
    )
    got = layer_results(wrapper_of(ours), *inputs, compiled)
    assert_close(got, layer_results(wrapper_of(stock), *inputs))


def test_adapter_files_are_pefts_own(tmp_path):
    ours, stock = pair(adapted())
    for name, model in (("ours", ours), ("stock", stock)):
        model.save_pretrained(tmp_path / name)
    first, second = (tmp_path / name / "adapter_model.safetensors" for name in ("ours", "stock"))
    assert first.read_bytes() == second.read_bytes()
    settings = [json.loads(path.with_name("adapter_config.json").read_bytes()) for path in (first, second)]
    for one in settings:  # PEFT writes its sets of names in any order.
        one |= {name: sorted(one[name] or ()) for name in ("target_modules", "target_parameters")}
    assert settings[0] == settings[1]
    before = step(ours)["output"]
    torch.optim.Adam([one for one in ours.parameters() if one.requires_grad], lr=0.01).step()
    ours.save_pretrained(tmp_path / "trained")
    loaded = peft.PeftModel.from_pretrained(tiny_lm(num_hidden_layers=1), tmp_path / "trained", is_trainable=True)
    assert_alike(ours, loaded)
    assert error(step(ours)["output"], before) > 0.01
