"""MoE blocks outside transformers' experts interface."""

import copy
from unittest import mock

import accelerate
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts

import hub_kernels
from hub_kernels.integrations.moe import parts

from .compare import assert_as_good_as, error, results
from .families import tiny_config, tokens

CONFIGS = {"llama4": transformers.Llama4TextConfig, "jetmoe": transformers.JetMoeConfig}
each_family = pytest.mark.parametrize("family", CONFIGS)


@pytest.fixture
def calls(monkeypatch):
    monkeypatch.setattr(parts, "moe_experts", spy := mock.Mock(wraps=parts.moe_experts))
    return spy.call_args_list


@torch.no_grad()
def build(family="llama4", experts_implementation=None, **changes):
    torch.manual_seed(0)
    config = tiny_config(CONFIGS[family], **changes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=experts_implementation)
    for block in blocks_of(model):
        for weight in block.parameters():
            weight.normal_(std=0.15)
    return model.bfloat16().float().eval()


def blocks_of(model):
    return [getattr(layer, "mlp", None) or layer.feed_forward for layer in model.model.layers]


def switched(model):
    hub_kernels.enable(twin := copy.deepcopy(model), kernels="moe")
    return twin


def first(out):
    return out[0] if isinstance(out, tuple) else out


@each_family
@pytest.mark.parametrize("top_k", [1, 2])
def test_a_block_matches_stock(family, top_k, target, calls):
    def run(block, *place):
        hidden = torch.randn(2, 19, 64, generator=torch.Generator().manual_seed(4)).bfloat16().to(*place)
        found = results(block.to(*place), first(block(hidden.requires_grad_())), hidden=hidden)
        # With one choice, JetMoE's softmax is constant.
        return {
            name: one for name, one in found.items() if (family, top_k, name) != ("jetmoe", 1, "router.layer.weight")
        }

    block = blocks_of(build(family, num_experts_per_tok=top_k))[0]
    got, eager = run(switched(block), *target), run(copy.deepcopy(block), *target)
    assert [call.kwargs["activation"] for call in calls] == ["silu"]
    assert_as_good_as(got, eager, run(block, target[0], torch.float64))


@each_family
def test_a_model_matches_stock_while_its_outputs_are_recorded(family, calls):
    model = build(family, hidden_act="mish", activation_function="mish")
    options = {"labels": tokens(), "output_hidden_states": True, "output_router_logits": True}
    got, expected = (one(tokens(), **options) for one in (switched(model), model))
    assert len(calls) == 2
    torch.testing.assert_close((got.logits, got.loss), (expected.logits, expected.loss))


@each_family
def test_the_kernel_reads_the_models_own_weights(family, calls):
    model = switched(build(family))
    model(tokens())
    assert {weight.data_ptr() for weight in calls[0].args[1:3]} <= {weight.data_ptr() for weight in model.parameters()}
    assert (type(blocks_of(model)[0]).__name__, 2, "moe", "") in hub_kernels.report(model)


@pytest.mark.parametrize(
    ("family", "child"), [("llama4", "experts"), ("llama4", "router"), ("jetmoe", "input_linear"), ("jetmoe", "router")]
)
def test_a_hook_on_a_part_gets_what_stock_gives_it(family, child, calls):
    def changed(module, inputs, out):
        return (
            (out[0] + 1, *out[1:])
            if family == "llama4" and child == "router"
            else out
            if child == "router"
            else 2 * out
        )

    models = [model := build(family), switched(model)]
    for one in models:
        getattr(blocks_of(one)[0], child).register_forward_hook(changed)
    torch.testing.assert_close(*(one(tokens()).logits for one in models))
    assert len(calls) == 1
    assert any("a hook" in row.reason for row in hub_kernels.report(models[1]))


@each_family
def test_lora_on_the_experts_trains_on_the_kernel(family, calls):
    targets = ["experts.gate_up_proj", "experts.down_proj", "mlp.input_linear.weight", "mlp.output_linear.weight"]
    model = get_peft_model(
        build(family, intermediate_size=32),  # which makes the first projection square
        LoraConfig(r=2, target_modules=[], target_parameters=targets, init_lora_weights=False),
    )
    got, expected = (results(one, one(tokens()).logits) for one in (switched(model), model))
    assert len(calls) == 2 and got.keys() == expected.keys()
    assert all(isinstance(weight, hub_kernels.ops.Weight) for call in calls for weight in call.args[1:3])
    assert max(error(got[name], expected[name]) for name in got) < 1e-5


@torch.no_grad()
def test_offloaded_experts_run_on_the_kernel(calls):
    block, hidden = blocks_of(build())[0], torch.randn(2, 5, 64)
    torch.testing.assert_close(accelerate.cpu_offload(switched(block), "cpu")(hidden), block(hidden))
    assert len(calls) == 1


@torch.no_grad()
def test_a_block_compiles_into_one_graph():
    block, hidden = blocks_of(build())[0], torch.randn(2, 5, 64)
    torch.testing.assert_close(
        torch.compile(switched(block), fullgraph=True, backend="aot_eager")(hidden), block(hidden)
    )


def test_a_name_that_was_asked_for_wins_until_the_model_is_named(everywhere, calls):
    def used():
        counts = [(calls.clear(), model(tokens()), len(calls))[-1] for model in models]
        return [count == 2 for count in counts]

    hub_kernels.enable()
    models = [build(), build(experts_implementation="eager"), build(experts_implementation="hub_kernels")]
    hub_kernels.enable()
    assert used() == [True, False, True]
    hub_kernels.disable()
    assert used() == [False, False, True]
    hub_kernels.enable(models[1])
    hub_kernels.disable(models[2])
    assert used() == [False, True, False]


def test_a_later_transformers_changes_the_experts(monkeypatch, calls):
    stock = Llama4TextExperts.forward
    monkeypatch.setattr(Llama4TextExperts, "forward", lambda self, hidden: stock(self, hidden).clamp(max=30))
    with pytest.warns(UserWarning, match="Llama4TextMoe: its stock code computes something else"):
        switched(build())(tokens())
    assert not calls


def test_dbrx_says_why_it_keeps_its_stock_code():
    attention, experts = {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8}, {"ffn_hidden_size": 16, "hidden_size": 32}
    config = transformers.DbrxConfig(
        d_model=32, n_heads=2, n_layers=1, vocab_size=96, attn_config=attention, ffn_config=experts
    )
    with pytest.warns(UserWarning, match="would need a copy"):
        switched(transformers.DbrxForCausalLM(config))
