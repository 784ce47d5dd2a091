"""A decoder's switched layers in 16 bits, in training, under other libraries and under tracers."""

import copy
import types
from pathlib import Path

import accelerate
import pytest
import torch
from peft import LoraConfig, get_peft_model

import hub_kernels
from hub_kernels.integrations import calls
from hub_kernels.integrations.compat import set_checkpointing

from ..harness import captured, run_python
from .causal import assert_same_step, enabled, row_of, step, tiny_causal
from .compare import error
from .families import tokens

on_each_device = pytest.mark.parametrize("rowwise", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
# With all experts chosen, rounding can't change the routing.
IN_16_BITS = dict.fromkeys(("llama", "qwen3", "gemma3_text", "olmo2", "phi3", "glm4", "cohere"), ())
IN_16_BITS |= dict.fromkeys(("qwen3_moe", "granitemoe", "mixtral", "gpt_oss"), (("num_experts_per_tok", 6),))
IN_16_BITS["deepseek_v3"] = (("num_experts_per_tok", 12), ("n_group", 1), ("topk_group", 1))


def dtypes_seen(model, run):
    """Those of the results of every module that our layers call, or that calls them. A hook would undo the fusions."""
    seen = {}

    def note(name, values):
        tensors = [one for one in torch.utils._pytree.tree_leaves(values) if isinstance(one, torch.Tensor)]
        seen[name] = [one.dtype for one in tensors]

    for name, layer in model.named_modules():
        if name.endswith(("_proj", "experts", "self_attn", "mlp", ".0", ".1", ".gate", ".router")):
            layer.register_forward_hook(lambda _, args, out, name=name: note(name, (args, out)))
    return run(model), seen


@on_each_device
@pytest.mark.parametrize("is_autocast", [False, True], ids=["bfloat16", "autocast"])
@pytest.mark.parametrize("family", IN_16_BITS)
def test_16_bits_have_the_dtypes_of_stock_code_and_no_more_error(family, is_autocast, rowwise, launches):
    def run(model):
        with torch.autocast(device, torch.bfloat16, enabled=is_autocast):
            out = model(ids, labels=ids, use_cache=False)
        out.loss.backward()
        return {
            "logits": out.logits.detach(),
            "gradients": torch.cat([one.grad.flatten() for one in model.parameters()]),
        }

    device = rowwise._runtime.DEVICE_TYPE
    exact = tiny_causal(family, "eager", experts_implementation="eager", **dict(IN_16_BITS[family]))
    exact, ids = exact.bfloat16().float().to(device), tokens(4, 24, device)
    stock = copy.deepcopy(exact).to(torch.float32 if is_autocast else torch.bfloat16)
    model = enabled(stock, kernels="rowwise")
    (got, our_dtypes), (rounded, stock_dtypes) = dtypes_seen(model, run), dtypes_seen(stock, run)
    is_autocast = False
    assert our_dtypes == stock_dtypes
    for name, expected in run(exact).items():
        assert got[name].dtype == rounded[name].dtype
        assert error(got[name], expected) < min(1.5 * error(rounded[name], expected), 0.2), name
    assert launches["rope"] == 2
    assert not [row for row in hub_kernels.report(model) if row.kernel and row.reason]


@on_each_device
@pytest.mark.parametrize("family", ["qwen3", "gemma4_text", "deepseek_v3"])
def test_a_step_in_float32_with_sdpa(family, rowwise, launches):
    device = rowwise._runtime.DEVICE_TYPE
    stock, ids = tiny_causal(family, experts_implementation="eager").to(device), tokens(2, 24, device)
    assert_same_step(step(enabled(stock, kernels="rowwise"), ids), step(stock, ids))
    assert launches["rope"] >= 2


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@on_each_device
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(reentrant, rowwise, launches):
    device = rowwise._runtime.DEVICE_TYPE
    stock, ids = tiny_causal("qwen3_moe", experts_implementation="eager").to(device).train(), tokens(2, 24, device)
    model = enabled(stock, kernels="rowwise")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(step(model, ids), step(stock, ids))
    assert [launches[op] for op in ("rope", "add_rms_norm", "route")] == [4, 4, 4]
    set_checkpointing(model, on=False)
    assert_same_step(step(model, ids), step(stock, ids))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "olmoe", "mixtral"])
def test_the_routers_logits_and_loss(family, launches):
    stock = tiny_causal(family, router_aux_loss_coef=1.0)
    model = enabled(stock)
    assert_same_step(*(step(one, tokens(), output_router_logits=True) for one in (model, stock)))
    assert launches["route"] == 2
    got, expected = (one(tokens(), output_router_logits=True) for one in (model, stock))
    torch.testing.assert_close((got.router_logits, got.aux_loss), (expected.router_logits, expected.aux_loss))


@pytest.mark.parametrize("is_early", [True, False], ids=["enabled first", "enabled last"])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {"target_modules": "all-linear", "modules_to_save": ["post_attention_layernorm", "q_norm"]}),
        ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": ["mlp.gate.weight"]}),
        ("hunyuan_v1_moe", {"target_modules": ["wg"]}),
    ],
)
def test_peft(family, options, is_early, launches):
    def adapted(model):
        torch.manual_seed(0)
        return get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, **options))

    stock = adapted(tiny_causal(family))
    model = adapted(enabled(tiny_causal(family))) if is_early else enabled(stock)
    for _ in range(2):
        assert_same_step(step(model, tokens()), step(stock, tokens()))
    assert launches["rope"] == 4
    assert launches["gated_activation"] + launches["route"] == 4  # A router gives way to an adapter on its Linear.
    with torch.no_grad():
        assert error(model.merge_and_unload()(tokens()).logits, stock(tokens()).logits) < 1e-5


@pytest.mark.parametrize("is_early", [True, False], ids=["enabled first", "enabled last"])
@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
@torch.no_grad()
def test_offloading(family, is_early, launches):
    stock = tiny_causal(family)
    model = accelerate.cpu_offload(enabled(stock) if is_early else copy.deepcopy(stock), "cpu")
    if not is_early:
        hub_kernels.enable(model)
    assert model.model.norm.weight.is_meta
    assert error(model(tokens()).logits, stock(tokens()).logits) < 1e-5
    assert launches["rms_norm"] == 9 and launches["rope"] == launches["gated_activation"] == 2


@pytest.mark.parametrize("family", ["qwen3", "gpt_oss"])
def test_a_compiler_gets_stock_code(family, launches):
    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    stock, graphs = tiny_causal(family, experts_implementation="batched_mm"), []
    model = enabled(stock, kernels="rowwise")
    model.forward = torch.compile(model.forward, fullgraph=True, backend=backend)
    assert_same_step(step(model, tokens()), step(stock, tokens()))
    del model.forward
    assert len(graphs) == 1 and "rowwise" not in graphs[0].code and not launches
    assert calls.TRACED in row_of(model, type(model.model.norm).__name__).reason
    model(tokens())
    assert launches["rope"] == 2


def test_export_gets_stock_code(launches):
    stock = tiny_causal("qwen3")
    program = torch.export.export(enabled(stock), (tokens(),), {"use_cache": False})
    assert "rowwise" not in str(program.graph) and not launches
    assert torch.equal(program.module()(tokens(), use_cache=False).logits, stock(tokens()).logits)


def test_torch_func_gets_stock_code(launches):
    def gradients(model):
        def loss(weights):
            return torch.func.functional_call(model, weights, tokens(), {"use_cache": False}).logits.square().mean()

        return torch.func.grad(loss)(dict(model.named_parameters()))

    stock = tiny_causal("qwen3", "eager")
    torch.testing.assert_close(gradients(enabled(stock)), gradients(stock))
    assert not launches


@pytest.mark.gpu
@pytest.mark.parametrize("rowwise", ["cuda"], indirect=True)
@torch.no_grad()
def test_a_cuda_graph(rowwise, launches):
    stock = tiny_causal("qwen3", "eager").cuda().model
    model, x, mask = enabled(stock), torch.randn(2, 24, 64, device="cuda"), torch.zeros(2, 1, 24, 24, device="cuda")
    tables = stock.rotary_emb(x, torch.arange(24, device="cuda")[None])
    graph, out = captured(lambda: model.layers[0](x, attention_mask=mask, position_embeddings=tables))
    x.normal_()
    graph.replay()
    assert error(out, stock.layers[0](x, attention_mask=mask, position_embeddings=tables)) < 1e-5
    assert launches["rope"] == launches["add_rms_norm"] == 2


WITHOUT_KERNELS = """
import pickle, sys
sys.modules["kernels"] = None
import inspect, torch, hub_kernels
from transformers.models.qwen3 import modeling_qwen3
from tests.integrations.causal import assert_same_step, enabled, step, tiny_causal
from tests.integrations.families import tokens

assert inspect.isfunction(modeling_qwen3.apply_rotary_pos_emb)
stock = tiny_causal("qwen3")
model, expected = enabled(stock), step(stock, tokens())
assert_same_step(step(model, tokens()), expected)
print(*(row.layer for row in hub_kernels.report(model) if row.kernel == "rowwise" and not row.reason))
assert torch.equal(step(stock, tokens())["logits"], expected["logits"])
assert b"hub_kernels" not in pickle.dumps(model)
compiled = torch.compile(model, fullgraph=True, backend="eager")
assert torch.equal(compiled(tokens(), use_cache=False).logits, expected["logits"])
"""


@pytest.mark.slow
def test_without_the_kernels_package(monkeypatch):
    """With it, as in the other tests, transformers makes a module of the function that applies RoPE."""
    monkeypatch.chdir(Path(__file__).parents[2])
    assert {"Qwen3Attention", "Qwen3RMSNorm", "Qwen3MLP"} <= set(run_python("-c", WITHOUT_KERNELS).split())


def test_a_rope_that_kernelize_has_chosen_runs(launches):
    model = enabled(tiny_causal("qwen3"))
    functions = [vars(layer.self_attn).get("_kernel_funcs", {}).get("rotary_pos_emb") for layer in model.model.layers]
    if None in functions:
        pytest.skip("needs a version of kernels that this transformers can use")
    calls = []
    for function in functions:
        function.forward = types.MethodType(lambda _, q, k, *rest: calls.append(q) or (q, k), function)
    model(tokens(2, 5))
    assert len(calls) == 2 and not launches["rope"]
