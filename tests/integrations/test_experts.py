"""The experts function on single layers: gates, dtypes and ids."""

import copy
import functools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from transformers.activations import ACT2FN

import hub_kernels
from hub_kernels.integrations.moe import gates
from hub_kernels.integrations.moe.forward import experts_forward
from hub_kernels.integrations.moe.gates import _search, gate_of
from hub_kernels.ops.moe import ClampedGate

from .compare import assert_layer_matches_eager, eager_copy, error, layer_inputs, layer_results
from .families import discover, experts_of, modeling_module, tiny_lm, tiny_model

# One family for each way through the function.
LAYOUTS = sorted({"mixtral", "gpt_oss", "nemotron_h", "ergo", "muse_spark", "inkling2"} & set(discover()))


def layer(family, *target):
    model = tiny_model(family).to(*target or ["cpu"])
    hub_kernels.enable(model)
    return experts_of(model)[0]


@pytest.mark.parametrize("family", LAYOUTS)
def test_ids_of_another_rank_add_nothing(family, target):
    experts = layer(family, *target)
    hidden, index, weights = layer_inputs(experts)
    index[::2, 0] = index[:8] = experts.down_proj.shape[0]
    assert_layer_matches_eager(experts, hidden, index, weights)
    got = layer_results(experts, hidden, index, weights)
    assert not got["output"][:8].any()
    assert not got["weights"][::2, 0].any()


@pytest.mark.parametrize("family", LAYOUTS)
def test_a_rank_may_get_no_tokens(family):
    experts = layer(family)
    got = layer_results(experts, *layer_inputs(experts, tokens=0))
    assert got["output"].shape == (0, 64)
    assert not got["down_proj"].any()


@pytest.mark.parametrize("family", LAYOUTS)
@pytest.mark.parametrize("hidden_dtype", [torch.float32, torch.bfloat16])
def test_autocast_returns_the_dtype_of_hidden(family, hidden_dtype):
    experts = layer(family)
    hidden, index, weights = layer_inputs(experts)
    with torch.autocast("cpu", torch.bfloat16):
        out = experts(hidden.to(hidden_dtype), index, weights)
    assert out.dtype == hidden_dtype
    assert 1e-4 < error(out, eager_copy(experts)(hidden, index, weights)) < 2e-2
    out.sum().backward()
    assert experts.down_proj.grad.dtype == torch.float32


def test_float32_input_and_biases_meet_bfloat16_weights():
    experts = layer("gpt_oss", torch.bfloat16)
    experts.down_proj_bias.data = experts.down_proj_bias.data.float()
    hidden, index, weights = layer_inputs(experts)
    out = experts(hidden.float(), index, weights)
    assert out.dtype == torch.float32
    assert error(out, eager_copy(experts).float()(hidden.float(), index, weights)) < 2e-2


@pytest.mark.parametrize("name", sorted(ACT2FN.keys() - {"xielu"}))
def test_every_activation_of_transformers(name, calls):
    model = tiny_lm(hidden_act=name, num_hidden_layers=1)
    hub_kernels.enable(model)
    (experts,) = experts_of(model)
    assert_layer_matches_eager(experts, *layer_inputs(experts))
    fused = name in ("silu", "swish", "relu", "relu2", "linear") or (name.startswith("gelu") and name != "gelu_10")
    assert isinstance(calls[0]["activation"], str) == fused


def test_a_first_call_with_fake_tensors_still_fuses():
    experts = layer("gpt_oss")
    _search.cache_clear()
    with FakeTensorMode():
        assert isinstance(gate_of(experts)[0], ClampedGate)


@torch.no_grad()
def test_compiled_code_notices_a_changed_gate():
    torch.compiler.reset()
    experts = layer("deepseek_v4")
    compiled, inputs = torch.compile(experts, fullgraph=True, backend="eager"), layer_inputs(experts)
    for experts.limit, experts.act_fn in [(2.0, ACT2FN["silu"]), (1.0, ACT2FN["silu"]), (1.0, ACT2FN["relu"])]:
        assert error(compiled(*inputs), eager_copy(experts)(*inputs)) < 1e-5


@torch.no_grad()
def test_one_compiled_function_tells_families_apart():
    torch.compiler.reset()
    compiled = torch.compile(experts_forward, fullgraph=True, backend="eager")
    for experts in map(layer, ["mixtral", "deepseek_v4", "hy_v4", "minimax_m3_vl"]):
        inputs = layer_inputs(experts)
        assert error(compiled(experts, *inputs), eager_copy(experts)(*inputs)) < 1e-5


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_an_unchanged_gate_is_not_resolved_again(family, monkeypatch):
    hub_kernels.enable(model := tiny_model(family))
    monkeypatch.setattr(gates, "gate_of", lambda experts: pytest.fail("the gate was resolved again"))
    experts = experts_of(copy.deepcopy(model))[0]
    assert_layer_matches_eager(experts, *layer_inputs(experts))


def test_changed_constants_take_effect():
    experts = layer("gpt_oss")
    for experts.limit, experts.alpha in [(7.0, 1.702), (1, 0.5), (float("inf"), 1.0)]:
        assert gate_of(experts) == (ClampedGate(experts.limit, experts.alpha, 1.0), True)
        assert_layer_matches_eager(experts, *layer_inputs(experts))


@pytest.mark.parametrize("limit", [-1.0, torch.tensor(2.0)])
def test_a_limit_that_the_kernels_refuse_runs_unfused(limit):
    experts = layer("gpt_oss")
    experts.limit = limit
    assert callable(gate_of(experts)[0])
    inputs = layer_inputs(experts)
    assert error(experts(*inputs), eager_copy(experts)(*inputs)) < 1e-5


def test_a_clamped_family_with_another_activation_runs_unfused():
    experts = layer("deepseek_v4")
    experts.act_fn = ACT2FN["gelu"]
    assert callable(gate_of(experts)[0])
    assert_layer_matches_eager(experts, *layer_inputs(experts))


def test_a_gate_replaced_on_one_module_is_called():
    experts = layer("gpt_oss")
    experts._apply_gate = lambda pre: pre[:, ::2] - pre[:, 1::2]
    assert_layer_matches_eager(experts, *layer_inputs(experts))


@pytest.mark.parametrize("family", sorted({"mixtral", "nemotron_h"} & set(LAYOUTS)))
def test_an_activation_with_a_hook_is_called(family):
    experts = layer(family)
    inputs = layer_inputs(experts)
    without = experts(*inputs)
    with experts.act_fn.register_forward_hook(lambda _, inputs, output: 3 * output):
        assert error(experts(*inputs), 3 * without) < 1e-5
    assert isinstance(gate_of(experts)[0], str)


def test_a_subclass_that_changes_only_gradients_is_called():
    experts = layer("gpt_oss")
    stock = type(experts)

    class Scaled(stock):
        @functools.wraps(stock._apply_gate)
        def _apply_gate(self, pre):
            return stock._apply_gate(self, 2 * pre - pre.detach())

    experts.__class__ = Scaled
    assert_layer_matches_eager(experts, *layer_inputs(experts))


SWISH = "gate.clamp(max=self.limit) * torch.sigmoid(self.alpha * gate.clamp(max=self.limit))"
UP = "up.clamp(-self.limit, self.limit)"


@pytest.mark.parametrize(
    ("formula", "fused"),
    [
        (f"{SWISH} * {UP}", True),
        (f"{SWISH} * ({UP} + 2)", False),
        (f"{SWISH} * up.clamp(max=self.limit)", False),
        (f"{SWISH} * up.clamp(-7, 7)", False),
        (f"{SWISH} * {UP} * (gate > -100)", True),  # the gate's output is already zero there
        (f"{SWISH} * {UP} * (up > -100)", False),
        (f"{SWISH} * {UP} * self.num_experts", False),
        (f"{SWISH.replace('gate', 'up')} * {UP.replace('up', 'gate')}", False),
    ],
)
def test_a_later_transformers_changes_the_formula(formula, fused, monkeypatch):
    experts = layer("gpt_oss")
    source = f"lambda self, pre: (lambda gate, up: {formula})(pre[..., ::2], pre[..., 1::2])"
    monkeypatch.setattr(type(experts), "_apply_gate", eval(source, vars(modeling_module("gpt_oss"))))
    assert isinstance(gate_of(experts)[0], ClampedGate) == fused
    assert_layer_matches_eager(experts, *layer_inputs(experts))


@pytest.mark.parametrize("family", LAYOUTS)
def test_compiled_layer_matches_eager(family, target):
    torch.compiler.reset()
    experts = layer(family, *target)
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_layer_matches_eager(experts, *layer_inputs(experts), call=compiled)


@pytest.mark.gpu
@pytest.mark.parametrize("target", [("cuda", torch.bfloat16), ("cuda", torch.float16)], indirect=True, ids=str)
@pytest.mark.parametrize("family", LAYOUTS)
@pytest.mark.parametrize("tokens", [1, 48])
@torch.no_grad()
def test_layer_in_a_cuda_graph(family, tokens, target):
    experts = layer(family, *target)
    hidden, index, weights = layer_inputs(experts, tokens)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = experts(hidden, index, weights)
    index.copy_((index + 1) % len(experts.down_proj))
    graph.replay()
    assert error(out, eager_copy(experts).double()(hidden.double(), index, weights.double())) < 2e-2
