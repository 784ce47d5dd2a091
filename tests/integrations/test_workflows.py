"""Whole models in use: LoRA, checkpointing, compilation and generation."""

import copy

import peft
import pytest
import torch

import hub_kernels

from .compare import assert_as_good_as, eager_copy, error, results
from .families import VOCABULARY, discover, experts_of, tiny_lm, tiny_model, tokens


def steady_lm(target, **changes):
    """Every token takes every expert, so that rounding can't change the routing."""
    return tiny_lm(**{"num_experts": 4, "num_experts_per_tok": 4} | changes).to(*target)


def run(model, call=None):
    ids = tokens(device=next(model.parameters()).device)
    return copy.deepcopy(results(model, (model if call is None else call)(input_ids=ids, use_cache=False).logits))


def assert_model_matches_eager(model, call=None):
    twin = eager_copy(model)
    hub_kernels.enable(model)
    assert_as_good_as(run(model, call), run(twin), run(twin.double()))


@pytest.mark.parametrize("inner", [24, 32], ids=["oblong", "hidden-is-twice-inner"])
@pytest.mark.parametrize("checkpointing", [False, True], ids=["plain", "checkpointed"])
def test_lora_on_expert_weights(target, inner, checkpointing, calls):
    model = steady_lm(target, moe_intermediate_size=inner).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=8, target_modules=[], target_parameters=targets, init_lora_weights=False)
    )
    assert_model_matches_eager(model)
    assert {call["activation"] for call in calls} == {"silu"}
    assert sum("lora_" in name for name in run(model)) == 8

    before = run(model)["output"]
    torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=0.01).step()
    assert error(run(model)["output"], before) > 0.1
    assert_model_matches_eager(model)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(target, reentrant, calls):
    model = steady_lm(target).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_model_matches_eager(model)
    assert len(calls) == 2 * len(experts_of(model))


def test_compiled_model_matches_eager(target):
    torch.compiler.reset()
    model = steady_lm(target, num_hidden_layers=1)
    assert_model_matches_eager(model, torch.compile(model, fullgraph=True, backend="aot_eager"))


@torch.no_grad()
def test_compiled_model_follows_the_switch():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    model = tiny_lm(num_hidden_layers=1, experts_implementation="batched_mm")
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    hub_kernels.enable(model)
    ours = compiled(input_ids=tokens(), use_cache=False).logits
    hub_kernels.disable(model)
    assert error(ours, compiled(input_ids=tokens(), use_cache=False).logits) < 1e-5
    assert ["bmm" in code for code in graphs] == [False, True]


@pytest.mark.skipif("step3p7" not in discover(), reason="no family has a limit for each layer")
@torch.no_grad()
def test_layers_with_different_gates_compile_into_one_graph():
    model = tiny_model("step3p7").eval()
    expected = model(input_ids=tokens(), use_cache=False)[0]
    hub_kernels.enable(model)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert error(compiled(input_ids=tokens(), use_cache=False)[0], expected) < 1e-5


def test_generate_uses_our_kernel_for_every_token(target, calls):
    model = steady_lm(target, eos_token_id=None)
    twin = eager_copy(model).double()
    hub_kernels.enable(model)
    prompt = tokens(2, 8, target[0])
    out = model.generate(prompt, max_new_tokens=6, do_sample=False, output_logits=True, return_dict_in_generate=True)
    assert len(calls) == 6 * len(experts_of(model))
    expected = twin(out.sequences[:, :-1]).logits[:, -6:]
    assert expected.shape == (2, 6, VOCABULARY)
    assert error(torch.stack(out.logits, dim=1), expected) < (1e-5 if target[1] == torch.float32 else 3e-2)
