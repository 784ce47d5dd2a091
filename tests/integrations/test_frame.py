"""What the switch does for any adapter, shown with small ones that mark their results."""

import copy
import gc
import inspect
import pickle
import sys

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers.models.llama import modeling_llama as llama

import hub_kernels
from hub_kernels import integrations, loader
from hub_kernels.integrations import reporting, switch
from hub_kernels.integrations.adapters import Adapter
from hub_kernels.integrations.plans import Plan, note_stock_call, plan_if_skippable, plan_of
from hub_kernels.ops import _dispatch, _loading

from .families import tiny_config, tokens

_recognisers = []
SEEN = []


def recognise(module):
    return _recognisers[0](module)


@pytest.fixture(autouse=True)
def adapt(monkeypatch):
    """Makes a function the only adapter."""
    for home in (integrations, switch, reporting):
        monkeypatch.setattr(home, "ADAPTERS", (Adapter("toy", __name__),))
    torch.compiler.reset()
    yield lambda recogniser: _recognisers.insert(0, recogniser)
    hub_kernels.disable()
    SEEN.clear()


def doubled(module, stock, *args, **kwargs):
    return 2 * stock(module, *args, **kwargs)


def counted(module, stock, *args, **kwargs):
    SEEN.append(type(module).__name__)
    return stock(module, *args, **kwargs)


def on(kind, run):
    return lambda module: Plan("toy", run) if isinstance(module, kind) else None


def tiny():
    torch.manual_seed(0)
    return llama.LlamaForCausalLM(tiny_config(transformers.LlamaConfig)).eval()


def unknown():
    """As one that was built before the first `enable`."""
    return pickle.loads(pickle.dumps(tiny()))


def doubles_its_logits(module):
    return Plan("toy", doubled) if isinstance(module, llama.LlamaRMSNorm) and hasattr(module, "last") else None


@pytest.mark.parametrize("how", ["eager", "model", "forward", "inside"])
@torch.no_grad()
def test_a_frozen_model_follows_the_switch_from_its_first_call(adapt, how):
    adapt(doubles_its_logits)
    model, expected = unknown(), tiny()(tokens()).logits
    model.model.norm.last = True
    function = {"eager": None, "model": model, "forward": model.forward, "inside": lambda *a, **k: model(*a, **k)}[how]
    call = model if function is None else torch.compile(function, fullgraph=True, backend="eager")
    gc.freeze()
    try:
        with torch._dynamo.config.patch(recompile_limit=2):
            for change, factor in [(hub_kernels.enable, 2), (hub_kernels.disable, 1)] * 3:
                change()
                torch.testing.assert_close(call(tokens(), use_cache=False).logits, factor * expected)
    finally:
        gc.unfreeze()


def test_layers_that_peft_adds_are_found_once(adapt):
    asked = []
    adapt(lambda module: asked.append(module) or (Plan("toy", counted) if hasattr(module, "lora_A") else None))
    model = tiny()
    hub_kernels.enable()
    model = get_peft_model(model, LoraConfig(target_modules=["q_proj", "lm_head"]))
    model(tokens())
    assert SEEN == ["Linear"] * 3
    asked.clear()
    model(tokens())
    assert not asked


def test_the_top_model_keeps_its_signature_and_is_found_through_peft(adapt):
    adapt(on(llama.LlamaForCausalLM, counted))
    model = get_peft_model(unknown(), LoraConfig(target_modules=["q_proj"]))
    hub_kernels.enable()
    model(tokens())
    assert SEEN == ["LlamaForCausalLM"]
    assert {"input_ids", "labels"} <= inspect.signature(model.get_base_model().forward).parameters.keys()


@pytest.mark.parametrize("derived", [False, True])
def test_a_decoder_layer_is_still_checkpointed(adapt, derived):
    adapt(on(llama.LlamaDecoderLayer, counted))
    model = tiny().train()
    for layer in model.model.layers if derived else ():
        layer.__class__ = type("Sharded", (type(layer),), {})
    model.gradient_checkpointing_enable()
    hub_kernels.enable(model)
    loss = model(tokens(), labels=tokens()).loss
    assert len(SEEN) == 2
    loss.backward()
    assert len(SEEN) == 4


def test_a_plan_runs_once_where_a_subclass_calls_its_base(adapt):
    class Base(nn.Module):
        def forward(self, x):
            return x + 1

    class Derived(Base):
        def forward(self, x):
            return 10 * super().forward(x) + 3

    layers = nn.ModuleList([Base(), Derived()])
    adapt(on(Base, doubled))
    hub_kernels.enable(layers)
    assert [layer(1) for layer in layers] == [4, 46]
    adapt(lambda module: Plan("toy", doubled, owner=Base) if isinstance(module, Base) else None)
    hub_kernels.enable(layers)
    assert [layer(1) for layer in layers] == [4, 43]
    assert [plan_if_skippable(layer) is not None for layer in layers] == [True, False]


def test_two_adapters_share_a_layer(adapt, monkeypatch):
    for home in (integrations, switch):
        monkeypatch.setattr(home, "ADAPTERS", (Adapter("toy", __name__), Adapter("other", __name__)))
    adapt(on(nn.Softsign, doubled))
    hub_kernels.enable(layer := nn.Softsign())
    assert layer(torch.tensor(1.0)) == 2


def test_a_parent_sees_its_childrens_plans_and_hooks(adapt):
    def recogniser(module):
        if isinstance(module, llama.LlamaDecoderLayer):
            SEEN.append(plan_of(module.mlp).run)
        return on(llama.LlamaMLP, doubled)(module)

    adapt(recogniser)
    hub_kernels.enable(model := tiny())
    assert [doubled, doubled] == SEEN
    mlp = model.model.layers[0].mlp
    with mlp.register_forward_hook(lambda *_: None):
        assert plan_if_skippable(mlp) is None
    assert plan_if_skippable(mlp) is plan_of(mlp)


def test_copies_run_on_their_own_weights(adapt):
    adapt(on(llama.LlamaRMSNorm, doubled))
    norm, x = llama.LlamaRMSNorm(4), torch.randn(4)
    expected = norm(x)
    hub_kernels.enable(norm)
    twin, replica = copy.deepcopy(norm), norm._replicate_for_data_parallel()
    replica.weight = twin.weight.data.fill_(3)
    torch.testing.assert_close([one(x) for one in (norm, twin, replica)], [2 * expected, 6 * expected, 6 * expected])


def test_a_probe_is_free_of_the_callers_state_and_leaves_it_alone(adapt):
    def probing(module):
        if isinstance(module, llama.LlamaModel):
            SEEN.append((torch.randn(2, 2) @ torch.randn(2, 2), plan_of(tiny().model.norm)))
        return on(llama.LlamaRMSNorm, doubled)(module)

    adapt(probing)
    model, state = unknown(), torch.manual_seed(5).get_state()
    with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
        hub_kernels.enable(model)
    hub_kernels.enable()
    product, plan = SEEN[-1]
    assert (SEEN[0][0].dtype, SEEN[0][0].is_cpu, SEEN[0][0].is_inference()) == (product.dtype, True, False)
    assert plan is None
    assert torch.equal(torch.get_rng_state(), state)


def test_a_layer_adds_one_python_call(adapt):
    def calls():
        sys.setprofile(lambda frame, event, _: event == "call" and SEEN.append(frame.f_code.co_name))
        try:
            layer(1)
        finally:
            sys.setprofile(None)
        return [SEEN.pop(0) for _ in list(SEEN)][2:]

    adapt(on(nn.Identity, doubled))
    hub_kernels.enable(layer := nn.Identity())
    assert calls() == ["forward", "doubled", "forward"]
    hub_kernels.disable()
    assert calls() == ["forward", "forward"]


@pytest.mark.parametrize("compiled", [False, True])
def test_report(adapt, compiled):
    def picky(module, stock, x):
        note_stock_call(module, "too small")
        return stock(module, x)

    def recogniser(module):
        if isinstance(module, llama.LlamaAttention):
            raise KeyError("odd")
        if isinstance(module, llama.LlamaMLP):
            return Plan("toy", picky, covers=("act_fn", "up_proj"))
        return Plan("toy", reason="too wide") if isinstance(module, nn.Embedding) else None

    adapt(recogniser)
    model = tiny()
    assert ("LlamaMLP", 2, None, "not enabled: call enable(model)") in hub_kernels.report(model)
    hub_kernels.enable(model)
    assert hub_kernels.report(model)[0] == ("LlamaMLP", 2, "toy", "")
    (torch.compile(model, fullgraph=True, backend="eager") if compiled else model)(tokens(), use_cache=False)
    model.model.layers[1].mlp.forward = lambda x: x
    assert str(hub_kernels.report(model)).splitlines() == [
        "Layer                 Count  Runs on  Why stock code",
        "LlamaMLP                  1  toy      some calls: too small",
        "Embedding                 1  stock    too wide",
        "LlamaAttention            2  stock    it could not be examined: KeyError: 'odd'",
        "LlamaMLP                  1  stock    its forward has been replaced",
        "Linear                   14  stock    no kernel for this kind of layer",
        "LlamaRMSNorm              5  stock    no kernel for this kind of layer",
        "SiLUActivation            1  stock    no kernel for this kind of layer",
        "LlamaRotaryEmbedding      1  stock    no kernel for this kind of layer",
    ]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_models_first_op_loads_all_its_kernels(adapt, monkeypatch, compiled):
    def first_op(module, stock, x):
        _dispatch.kernel_for("first", x.device)
        return stock(module, x)

    def recogniser(module):
        plans = {nn.Embedding: Plan("first", first_op), llama.LlamaMLP: Plan("second", doubled)}
        plans[llama.LlamaRMSNorm] = Plan("for a loss", doubled, for_training=True)
        return plans.get(type(module), Plan("unused", reason="too wide"))

    monkeypatch.setattr(loader, "get_kernel", lambda name, device: SEEN.append(name) or sys)
    monkeypatch.setattr(_dispatch, "_kernels", {})
    monkeypatch.setattr(_loading, "_tried", set())
    adapt(recogniser)
    hub_kernels.enable(model := tiny())
    (torch.compile(model, fullgraph=True, backend="eager") if compiled else model)(tokens(), use_cache=False)
    assert set(SEEN) == {"first", "second"}


def test_enable_warns_if_it_switches_nothing(adapt):
    adapt(lambda module: Plan("toy", reason="too wide") if isinstance(module, nn.Embedding) else None)
    with pytest.warns(UserWarning, match="no layer of this LlamaForCausalLM.*Embedding: too wide") as caught:
        hub_kernels.enable(tiny())
    assert caught[0].filename == __file__
