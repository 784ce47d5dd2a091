"""A graph never goes stale, and what it can't stand for runs eagerly."""

import copy
import gc
import pickle
import threading
import weakref

import pytest
import torch
import transformers
from torch import nn

import hub_kernels
from hub_kernels.integrations.compat import set_checkpointing
from hub_kernels.integrations.generation.shelf import Shelf

from .cases import CACHE, assert_like_stock, assert_near, forcing, generate, pair, prompt, reason_of


def projection(model):
    return model.model.layers[1].self_attn.o_proj


def train(model):
    projection(model).weight.grad = projection(model).weight.detach() * 3
    torch.optim.SGD([projection(model).weight], lr=1).step()


def move(model):
    device = model.device
    model.to("cpu")
    projection(model).weight.data = -projection(model).weight.data
    model.to(device)


CHANGES = {  # and how many graphs they take in all, if that is certain
    "trained": (train, 1),
    "moved": (move, None),
    "replaced": (lambda model: setattr(projection(model), "weight", nn.Parameter(-projection(model).weight)), 2),
    "transposed": (lambda model: setattr(projection(model).weight, "data", projection(model).weight.data[:, :].mT), 2),
    "wrapped anew": (
        lambda model: setattr(projection(model), "weight", nn.Parameter(projection(model).weight.data.neg_())),
        None,
    ),
    "setting": (lambda model: setattr(model.model.layers[0].self_attn, "scaling", 2.0), 2),
    "config": (lambda model: setattr(model.config, "num_hidden_layers", 1), None),
    "module": (lambda model: setattr(model.model.layers[0].mlp, "act_fn", nn.Tanh()), 2),
    "hook": (lambda model: projection(model).register_forward_hook(lambda module, inputs, out: -out), 1),
    "forward": (lambda model: setattr(projection(model), "forward", lambda x: x[..., :64]), 1),
    "own hook": (
        lambda model: model.register_forward_hook(lambda module, inputs, out: out.logits.neg_() is None or None),
        1,
    ),
}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("during", [False, True])
def test_a_change(name, during, device, dtype, seen):
    (stock, ours), (change, captures) = pair("square llama", device, dtype), CHANGES[name]
    before = generate(ours, prompt(device))
    models = iter([stock, ours])

    def options():
        model = next(models)
        if not during:
            change(model)
            return {}

        def criterion(ids, scores):
            if ids.shape[1] == 10:
                change(model)
            return ids[:, 0] < 0

        return {"stopping_criteria": [criterion]}

    got, _ = assert_like_stock(ours, stock, prompt(device), options)
    assert (got.logits[-1] - before.logits[-1]).norm() > 0.1 * before.logits[-1].norm()
    assert captures in (None, seen.captures)


def test_a_patched_function(device, dtype, seen, monkeypatch):
    stock, ours = pair("llama", device, dtype)
    generate(ours, prompt(device))
    monkeypatch.setattr(type(ours.model.layers[0].mlp), "forward", lambda self, x: -x)
    seen.launches = 0
    assert_like_stock(ours, stock, prompt(device))
    assert not seen.launches and "is patched" in reason_of(ours)


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_adapters_that_are_switched(name, device, dtype, seen):
    peft = pytest.importorskip("peft", exc_type=ImportError)
    experts = ["experts.gate_up_proj", "experts.down_proj"] if name == "qwen3_moe" else None
    config = peft.LoraConfig(target_modules=["q_proj", "o_proj"], target_parameters=experts, init_lora_weights=False)
    stock = peft.get_peft_model(pair(name, device, dtype)[0], config)
    if not experts:
        stock.add_adapter("other", copy.deepcopy(config))
    ours = copy.deepcopy(stock.eval())
    hub_kernels.enable(ours)

    def check():
        seen.launches = 0
        assert_like_stock(ours, stock, prompt(device))
        assert seen.launches >= 8, reason_of(ours)

    check()
    with ours.disable_adapter(), stock.disable_adapter():
        check()
    for change in ([] if experts else [lambda model: model.set_adapter("other")]) + [
        lambda model: model.merge_adapter()
    ]:
        change(ours), change(stock)
        check()


def test_rollouts_between_steps_of_training_keep_their_graph(device, dtype, seen):
    """As a trainer has the model: in training mode, under autocast, and with checkpointing switched off and on."""
    stock, ours = pair("llama", device, dtype)
    for _ in range(2):
        for model in (stock.train(), ours.train()):
            set_checkpointing(model, on=True)
            set_checkpointing(model, on=False)
            train(model)
        with torch.autocast(device, torch.bfloat16, enabled=dtype != torch.float32):
            assert_like_stock(ours, stock, prompt(device))
    assert seen.captures == 1, reason_of(ours)


@pytest.mark.gpu
def test_weights_that_are_trained_under_autocast(device, seen):
    stock, ours = pair("llama", device, torch.float32)
    for _ in range(2):
        train(ours), train(stock)
        with torch.autocast(device, torch.bfloat16):
            expected = generate(stock, prompt(device))
            got = generate(ours, prompt(device), logits_processor=[forcing(expected.sequences)])
        assert_near(torch.stack(got.logits), torch.stack(expected.logits), torch.bfloat16)
    assert seen.captures == 1, reason_of(ours)


def with_dropout(model):
    model.model.layers[0].self_attn.attention_dropout = 0.5
    model.train()


EAGER = {
    "output_hidden_states is set": (None, {"output_hidden_states": True}),
    "its cache is a StaticCache": (None, {"cache_implementation": "static", "disable_compile": True}),
    "one token for each row": (None, {"use_cache": False}),
    "draws random numbers": (with_dropout, {}),
    "a Linear has hooks": (CHANGES["hook"][0], {}),
}


@pytest.mark.parametrize("reason", EAGER)
def test_what_runs_eagerly_says_why(reason, device, dtype, seen):
    (stock, ours), (change, options) = pair("llama", device, dtype), EAGER[reason]
    for model in (stock, ours) if change else ():
        change(model)
    assert_like_stock(ours, stock, prompt(device), lambda: options)
    assert not seen.launches and reason in reason_of(ours)


def test_frequencies_that_follow_the_length(device, dtype, seen):
    stock, ours = pair("dynamic llama", device, dtype)
    assert_like_stock(ours, stock, prompt(device))
    assert not seen.launches and ("depends on" if device == "cpu" else "can't be captured") in reason_of(ours)
    assert torch.rand(2, device=device).isfinite().all()


def test_threads_share_a_model(device, dtype, seen):
    """Each captures while the other samples."""
    stock, ours = pair("llama", device, dtype)
    prompts = [prompt(device, seed=seed) for seed in range(3)]
    expected = [generate(stock, inputs, max_new_tokens=20) for inputs in prompts]
    results, barrier = {}, threading.Barrier(len(prompts))

    def work(index):
        barrier.wait()
        options = {"do_sample": True, "logits_processor": [forcing(expected[index].sequences)], "max_new_tokens": 20}
        options |= {"return_dict_in_generate": True, "output_logits": True}
        results[index] = [ours.generate(**prompts[index], **options) for _ in range(2)]

    threads = [threading.Thread(target=work, args=[index]) for index in range(len(prompts))]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    for index, one in enumerate(expected):
        for got in results[index]:
            assert_near(torch.stack(got.logits), torch.stack(one.logits), dtype)
    assert seen.launches >= 6 * 16, reason_of(ours)


@pytest.mark.parametrize("ending", ["disable", "del"])
def test_graphs_are_freed(ending, device, dtype, seen):
    _, ours = pair("llama", device, dtype)
    generate(ours, prompt(device))
    ((step, _),) = ours._kernel_slot.kept[Shelf]._steps.values()
    graph, step, layer = weakref.ref(step.graph), weakref.ref(step), ours.model.layers[0]
    assert b"hub_kernels" not in pickle.dumps(ours) and not copy.deepcopy(ours)._kernel_slot.kept
    if ending == "disable":
        hub_kernels.disable(ours)
    else:
        del ours
    assert step() is None and layer is not None
    gc.collect()
    assert graph() is None


def test_weights_may_be_swapped_afterwards(device, dtype, seen):
    """Torch refuses that for a tensor that has a weak reference."""
    _, ours = pair("llama", device, dtype)
    generate(ours, prompt(device))
    other = nn.Parameter(-projection(ours).weight.detach())
    torch.utils.swap_tensors(projection(ours).weight, other)
    assert torch.equal(projection(ours).weight, -other) and seen.launches


def test_a_graph_keeps_no_weight_alive(device, dtype, seen):
    _, ours = pair("llama", device, dtype)
    out = generate(ours, prompt(device))
    weight = weakref.ref(projection(ours).weight.untyped_storage())
    ours.half()
    assert weight() is None and type(out[CACHE]) is transformers.DynamicCache
