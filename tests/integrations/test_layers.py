"""What the adapters for a decoder's small layers leave as it was, and when they give way to stock code."""

import copy
import pickle
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.gemma import modeling_gemma as gemma
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3 import modeling_qwen3 as qwen3

import hub_kernels
from hub_kernels.integrations import probes
from hub_kernels.integrations.deferred import Deferred

from .causal import assert_same_step, enabled, row_of, step, tiny_causal
from .compare import error
from .families import tokens

QWEN3_CALLS = {"rms_norm": 3, "add_rms_norm": 2, "rope": 2, "gated_activation": 2}


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("qwen3", QWEN3_CALLS),
        ("granitemoe", {"rms_norm": 3, "add_rms_norm": 2, "rope": 2, "route": 2}),
        ("phi3", QWEN3_CALLS),
        ("mamba2", {"rms_norm": 5}),
    ],
)
def test_the_launches_of_a_step(family, expected, launches):
    """The norms of q and k go with RoPE. Two of Mamba-2's norms are the gated ones inside our mixer."""
    model = enabled(tiny_causal(family))
    model(tokens())
    assert launches == expected
    assert not any(row.reason for row in hub_kernels.report(model) if row.kernel)


def observed(model, name, register):
    seen = []
    getattr(model.get_submodule(f"model.layers.0.{name}"), register)(lambda _, *values: seen.append(values))
    results = step(model, tokens())
    leaves = torch.utils._pytree.tree_leaves(seen)
    assert not any(isinstance(one, Deferred) for one in leaves)
    return results | {f"seen {place}": one.detach() for place, one in enumerate(leaves) if one is not None}


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
@pytest.mark.parametrize(
    "register", ["register_forward_hook", "register_forward_pre_hook", "register_full_backward_hook"]
)
@pytest.mark.parametrize(
    ("family", "name"),
    [
        *(("qwen3", name) for name in ("post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm")),
        *(("qwen3", name) for name in ("self_attn.o_proj", "mlp.act_fn", "mlp.down_proj")),
        ("gemma2", "post_attention_layernorm"),  # a branch
        ("hunyuan_v1_moe", "mlp.gate.wg"),
    ],
)
def test_a_hook_sees_what_it_sees_in_stock_code(family, name, register, launches):
    stock = tiny_causal(family)
    model = enabled(stock)
    expected = observed(stock, name, register)
    assert "seen 0" in expected
    assert_same_step(observed(model, name, register), expected)
    assert launches


@pytest.mark.parametrize("name", ["post_attention_layernorm", "self_attn.q_norm", "self_attn", "mlp.act_fn"])
def test_a_hook_can_change_a_result(name, launches):
    stock = tiny_causal("qwen3")
    model = enabled(stock)
    for one in (model, stock):
        layer = one.get_submodule(f"model.layers.0.{name}")
        layer.register_forward_hook(lambda _, __, out: (out[0].sin(), *out[1:]) if type(out) is tuple else out.sin())
    assert_same_step(step(model, tokens()), step(stock, tokens()))


def replace_by_function(mlp):
    del mlp.act_fn
    mlp.act_fn = F.gelu


CHANGES = {
    "eps": ("qwen3", lambda layer: setattr(layer.post_attention_layernorm, "variance_epsilon", 0.05), True),
    "eps of q": ("qwen3", lambda layer: setattr(layer.self_attn.q_norm, "variance_epsilon", 0.05), True),
    "huge eps": ("qwen3", lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 3.0), False),
    "no norm": ("qwen3", lambda layer: setattr(layer.self_attn, "k_norm", nn.Identity()), True),
    "activation": ("qwen3", lambda layer: setattr(layer.mlp, "act_fn", nn.GELU()), True),
    "odd activation": ("qwen3", lambda layer: setattr(layer.mlp, "act_fn", nn.Tanh()), False),
    "function": ("qwen3", lambda layer: replace_by_function(layer.mlp), False),
    "inside the activation": ("gemma", lambda layer: setattr(layer.mlp.act_fn, "act", torch.tanh), False),
    "top_k": ("qwen3_moe", lambda layer: setattr(layer.mlp.gate, "top_k", 3), True),
    "normalising": ("qwen3_moe", lambda layer: setattr(layer.mlp.gate, "norm_topk_prob", True), True),
    "groups": ("deepseek_v3", lambda layer: setattr(layer.mlp.gate, "topk_group", 1), True),
}


@pytest.mark.parametrize("what", CHANGES)
def test_a_change_after_enable_counts_at_once(what, launches):
    family, change, is_native_again = CHANGES[what]
    stock = tiny_causal(family)
    model, before = enabled(stock), step(stock, tokens())["logits"]
    model(tokens())
    for one in (model, stock):
        change(one.model.layers[0])
    expected = step(stock, tokens())
    assert error(before, expected["logits"]) > 1e-3
    for _ in range(2):
        assert_same_step(step(model, tokens()), expected)
    rows = [row for row in hub_kernels.report(model) if row.layer.endswith(("Norm", "MLP", "Router", "Attention"))]
    assert is_native_again == (not any(row.reason for row in rows))


def turned_the_other_way(x):
    return torch.cat([x[..., x.shape[-1] // 2 :], -x[..., : x.shape[-1] // 2]], -1)


PATCHES = {
    "a norm's forward": (
        "qwen3",
        "Qwen3RMSNorm",
        qwen3.Qwen3RMSNorm,
        "forward",
        lambda norm, x: norm.weight * x.tanh(),
    ),
    "a norm's method": ("gemma", "GemmaRMSNorm", gemma.GemmaRMSNorm, "_norm", lambda _, x: x.tanh()),
    "an MLP's forward": ("qwen3", "Qwen3MLP", qwen3.Qwen3MLP, "forward", lambda mlp, x: mlp.down_proj(mlp.up_proj(x))),
    "RoPE": ("qwen3", "Qwen3Attention", qwen3, "apply_rotary_pos_emb", lambda q, k, *_: (q.flip(-1), k)),
    "RoPE's helper": ("qwen3", "Qwen3Attention", qwen3, "rotate_half", turned_the_other_way),
}


@pytest.mark.parametrize("is_early", [True, False], ids=["before enable", "after enable"])
@pytest.mark.parametrize("what", PATCHES)
def test_patched_code_is_run(what, is_early, launches):
    family, layer, *patch = PATCHES[what]
    stock = tiny_causal(family)
    model, before = enabled(stock), step(stock, tokens())
    model(tokens())
    with mock.patch.object(*patch):
        model = enabled(stock) if is_early else model
        expected = step(stock, tokens())
        assert error(before["logits"], expected["logits"]) > 1e-3
        assert_same_step(step(model, tokens()), expected)
        assert "patched" in row_of(model, layer).reason or "replaced" in row_of(model, layer).reason
    hub_kernels.enable(model)
    assert_same_step(step(model, tokens()), before)
    assert row_of(model, layer)[2:] == ("rowwise", "")


def test_a_subclass_with_the_same_formula_keeps_its_side_effects(launches):
    class CountingRMSNorm(llama.LlamaRMSNorm):
        def forward(self, x):
            calls.append(x)
            return super().forward(x)

    model, calls = tiny_causal("llama"), []
    model.model.layers[0].post_attention_layernorm.__class__ = CountingRMSNorm
    hub_kernels.enable(model)
    model(tokens())
    assert len(calls) == 1
    assert row_of(model, "CountingRMSNorm")[2:] == (None, "its code is patched, or is not transformers' own")


class ToyRMSNorm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight, self.eps, self.formula = nn.Parameter(torch.randn(16)), 1e-6, formula

    def forward(self, x):
        return self.weight * self.formula(x, x.square().mean(-1, keepdim=True), self.eps)


class ToyMLP(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.gate, self.up, self.down, self.formula = nn.Linear(16, 8), nn.Linear(16, 8), nn.Linear(8, 16), formula

    def forward(self, x):
        return self.down(self.formula(self.gate(x), self.up(x)))


class ToyRouter(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight, self.formula = nn.Parameter(torch.randn(6, 16)), formula

    def forward(self, x):
        logits = F.linear(x, self.weight)
        scores, ids = logits.sigmoid().topk(2)
        return logits, self.formula(scores, scores.sum(-1, keepdim=True)), ids


FORMULAS = {
    ToyRMSNorm: [
        lambda x, square, eps: x * (square + eps).rsqrt(),
        lambda x, square, eps: x / (square.sqrt() + eps),
        lambda x, square, eps: x * square.clamp(min=eps).rsqrt(),
        lambda x, square, eps: x * (square + 2 * eps).rsqrt(),
        lambda x, square, eps: x * (square + eps).rsqrt().detach(),
        lambda x, square, eps: (x - x.mean(-1, keepdim=True)) * (square + eps).rsqrt(),
    ],
    ToyMLP: [
        lambda gate, up: F.silu(gate) * up,
        lambda gate, up: F.silu(gate) * up.clamp(max=1e4),
        lambda gate, up: gate * gate.sigmoid().detach() * up,
        lambda gate, up: gate * (1.01 * gate).sigmoid() * up,
    ],
    ToyRouter: [
        lambda scores, total: scores / total,
        lambda scores, total: scores / (total + 1e-6),
        lambda scores, total: scores / total.detach(),
        lambda scores, total: scores.softmax(-1),
    ],
}


@pytest.mark.parametrize("kind", FORMULAS)
def test_a_near_miss_stays_stock(kind, monkeypatch, launches):
    """The first formula of each list is the kernel's. These classes pass for transformers' own."""
    monkeypatch.setattr(probes, "_STOCK_PACKAGES", (*probes._STOCK_PACKAGES, __name__))
    layers = enabled(nn.ModuleList(map(kind, FORMULAS[kind])))
    for layer in layers:
        layer(torch.randn(3, 16))
    assert launches.total() == 1
    rows = [tuple(row[1:]) for row in hub_kernels.report(layers) if row.layer == kind.__name__]
    assert rows == [(1, "rowwise", ""), (len(layers) - 1, None, "it matched none of the kernel's formulas")]


def test_two_models_of_one_family_switch_apart(launches):
    def launched(model):
        launches.clear()
        return model(tokens()).logits, Counter(launches)

    first, second = tiny_causal("qwen3"), tiny_causal("qwen3")
    expected = first(tokens()).logits
    hub_kernels.enable(first)
    assert launched(first)[1] == QWEN3_CALLS
    assert torch.equal(launched(second)[0], expected) and not launches
    hub_kernels.enable(second)
    hub_kernels.disable(first)
    assert launched(second)[1] == QWEN3_CALLS
    assert torch.equal(launched(first)[0], expected) and not launches


def test_a_deep_copy_is_switched_and_a_pickle_is_not(launches):
    stock = tiny_causal("qwen3")
    model = enabled(stock)
    model(tokens())
    data, twin = pickle.dumps(model), copy.deepcopy(model)
    assert b"hub_kernels" not in data
    expected = step(stock, tokens())
    model.apply(lambda layer: [one.data.zero_() for one in layer.parameters()])
    for one, calls in ((pickle.loads(data), {}), (twin, QWEN3_CALLS)):
        launches.clear()
        assert_same_step(step(one, tokens()), expected)
        assert launches == calls


def test_odd_inputs_get_stock_code(launches):
    stock = tiny_causal("llama").model.norm
    norm = enabled(stock)
    for x in (torch.randn(3, 64).double(), torch.randn(64, 3).T, torch.randn(3, 1), torch.randint(9, (3, 64))):
        assert torch.equal(norm(x), stock(x)) and norm(x).stride() == stock(x).stride()
    assert not launches
    assert row_of(norm, "LlamaRMSNorm").reason.startswith("some calls: the input is not a plain tensor")
    x = torch.randn(2, 5, 3, 64).transpose(1, 2)
    assert norm(hidden_states=x).stride() == stock(x).stride() and launches
    with pytest.raises(RuntimeError, match="must match"):
        norm(torch.randn(3, 5))
