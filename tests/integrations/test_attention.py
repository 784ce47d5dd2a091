"""Models with attention sinks, on our kernel and on stock code."""

import copy
import importlib
import inspect
import pickle
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss

import hub_kernels
from hub_kernels.integrations.attention import adapter, forward

from ..attention.conftest import REFERENCES
from ..attention.test_attention import Largest
from ..harness import native_device
from .compare import assert_as_good_as, enable_without_a_trace, error, results
from .families import tiny_config, tokens
from .mamba2_models import cache_keyword

FAMILIES = sorted(
    path.parent.name
    for path in (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
    if b"s_aux=" in path.read_bytes()
)
STOCK = {
    "deepseek_v4": "rules of its own",
    "hy_v4": "rules of its own",
    "hy_v4_vl": "rules of its own",
    "openai_privacy_filter": "not causal",
}
LENGTHS = (7, 1, 12, 4)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return native_device("attention", request, REFERENCES)


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(forward, "_LEAST_ON_CPU", 0)
    monkeypatch.setattr(forward, "_LEAST_ON_CUDA", 0)


@pytest.fixture
def calls(monkeypatch):
    spy = mock.Mock(wraps=forward.sink_attention)
    monkeypatch.setattr(forward, "sink_attention", spy)
    return spy.call_args_list


def stock_model(family="gpt_oss", device="cpu", **changes):
    """Every token goes to both experts, so that rounding can't send it elsewhere."""
    kind = transformers.CONFIG_MAPPING[family]
    sizes = {"num_attention_heads": 4, "num_local_experts": 2, "num_experts": 2, "n_routed_experts": 2}
    sizes |= {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
    config = tiny_config(kind, **{name: value for name, value in sizes.items() if hasattr(kind(), name)} | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, parameter in model.named_parameters():
        if "self_attn" in name and "norm" not in name:
            parameter.data.normal_(std=1.0 if "sinks" in name else 0.12)
    return model.to(device).eval()


def enabled(model):
    model = copy.deepcopy(model)
    hub_kernels.enable(model, kernels="attention")
    return model


def row_of(model):
    """The layer's RoPE has a row too."""
    rows = [row for row in hub_kernels.report(model) if row.layer.endswith("Attention")]
    return next(row for row in rows if row.kernel != "rowwise")


def padding(device="cpu"):
    return (torch.arange(24, device=device) >= torch.tensor([[0], [9]], device=device)).long()


def outcome(model, **inputs):
    """Without sinks, stock code gives padding that sees no token a mean of all values."""
    logits = model(**inputs).logits
    return copy.deepcopy(results(model, logits * inputs.get("attention_mask", logits.new_ones(1))[..., None]))


def assert_equal(ours, stock, **inputs):
    got, expected = outcome(ours, **inputs), outcome(stock, **inputs)
    assert got.keys() == expected.keys()
    assert max(error(got[name], expected[name]) for name in expected) < 2e-4


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in STOCK])
def test_families(device, family, calls):
    stock = stock_model(family, device)
    ours = enabled(stock)
    assert_equal(ours, stock, input_ids=tokens(device=device))
    assert_equal(ours, stock, input_ids=tokens(device=device), attention_mask=padding(device))
    assert [call.kwargs["window"] for call in calls] == [5, None] * 2
    assert row_of(ours)[1:] == (2, "attention", "")


@pytest.mark.parametrize("family", [family for family in FAMILIES if family in STOCK])
def test_families_that_keep_stock_code(family):
    names = vars(importlib.import_module(f"transformers.models.{family}.modeling_{family}"))
    (kind,) = (
        kind
        for name, kind in names.items()
        if name.endswith("Attention") and inspect.isclass(kind) and "s_aux=" in inspect.getsource(kind)
    )
    config, takes_index = (
        transformers.CONFIG_MAPPING[family]().get_text_config(),
        "layer_idx" in str(inspect.signature(kind)),
    )
    with torch.device("meta"):
        layer = kind(config, 0) if takes_index else kind(config)
    row = row_of(layer)
    assert row.kernel is None and STOCK[family] in row.reason


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("batch", ["plain", "padded", "packed"])
def test_in_16_bits(device, calls, autocast, batch):
    # With only a few sinks, the error of their gradient varies widely by chance.
    exact = stock_model("granite_swa", device, num_attention_heads=32).bfloat16().float()
    stock = exact if autocast else copy.deepcopy(exact).bfloat16()
    positions = torch.arange(24, device=device)[None] % 10
    extra = {"plain": {}, "padded": {"attention_mask": padding(device)}, "packed": {"position_ids": positions}}
    inputs = {"input_ids": tokens(device=device), "use_cache": False, **extra[batch]}
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        got, eager = outcome(enabled(stock), **inputs), outcome(stock, **inputs)
    assert_as_good_as(got, eager, outcome(exact, **inputs))
    assert len(calls) == 2


def test_padding_gets_stock_results_too(device, calls):
    stock = stock_model(device=device)
    ours, ids = enabled(stock), tokens(device=device)
    for mask in (padding(device), padding(device).flip(1), (ids % 3 > 0).long(), torch.ones_like(ids)):
        assert error(ours(ids, mask).logits, stock(ids, mask).logits) < 1e-5
    assert ["key_mask" in call.kwargs for call in calls] == [True] * 6 + [False] * 2


@pytest.mark.parametrize("marks", ["position_ids", "seq_idx", "cu_seq_lens_q"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_sequences(device, calls, marks, use_cache):
    stock, ids = stock_model(device=device), tokens(1, device=device)
    collator = transformers.DataCollatorWithFlattening(return_seq_idx=True, return_flash_attn_kwargs=True)
    values = collator([{"input_ids": part.tolist()} for part in ids[0].split(LENGTHS)])[marks].to(device)
    ours = enabled(stock)
    got = results(ours, ours(ids, use_cache=use_cache, **{marks: values}).logits)
    expected = results(stock, torch.cat([stock(part).logits for part in ids.split(LENGTHS, 1)], 1))
    assert max(error(got[name], expected[name]) for name in expected) < 2e-4
    assert [call.kwargs["cu_seqlens"].tolist() for call in calls] == [[0, 7, 8, 20, 24]] * 2


def test_packed_rows_with_padding(device, calls):
    stock, ids = stock_model(device=device), tokens(device=device)
    numbers = (torch.arange(24, device=device) >= torch.tensor([[5], [15]], device=device)).int()
    logits = enabled(stock)(ids, padding(device), seq_idx=numbers).logits
    for row, start, stop in ((0, 0, 5), (0, 5, 24), (1, 9, 15), (1, 15, 24)):
        assert error(logits[row, start:stop], stock(ids[row, None, start:stop]).logits[0]) < 1e-4
    assert len(calls) == 2


def test_positions_that_skip_part_sequences_as_in_stock_code(calls):
    stock = stock_model("granite_swa")
    positions = torch.arange(24)[None] + 5 * (torch.arange(24) > 10)
    for use_cache in (False, True):
        assert_equal(enabled(stock), stock, input_ids=tokens(), position_ids=positions, use_cache=use_cache)
    assert len(calls) == 4


@pytest.mark.parametrize("kind", ["sliding", "whole", "static"])
@torch.no_grad()
def test_caches(device, calls, kind):
    stock, ids, mask = stock_model(device=device), tokens(device=device), padding(device)
    ours, outcomes = enabled(stock), []
    for model in (stock, ours):
        cache = {
            "sliding": transformers.DynamicCache(config=model.config),
            "whole": transformers.DynamicCache(),
            "static": transformers.StaticCache(model.config, 32),
        }[kind]
        steps = zip((0, 3, 4, 11, 12, 13, 15), (3, 4, 11, 12, 13, 15, 24), strict=True)
        keywords = {cache_keyword(model): cache}
        outcomes.append(torch.cat([model(ids[:, a:b], mask[:, :b], **keywords).logits for a, b in steps], 1))
    assert error(outcomes[1], outcomes[0]) < 1e-5
    assert len(calls) == 14 if kind != "static" else len(calls) >= 2 and "static cache" in row_of(ours).reason


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 2}, {"cache_implementation": "static", "disable_compile": True}, {"use_cache": False}],
    ids=["greedy", "beams", "static", "no cache"],
)
def test_generate(device, calls, options):
    stock = stock_model(device=device)
    settings = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    expected, got = (
        model.generate(tokens(device=device), attention_mask=padding(device), **settings, **options)
        for model in (stock, enabled(stock))
    )
    assert torch.equal(got.sequences, expected.sequences)
    assert error(torch.stack(got.logits), torch.stack(expected.logits)) < 1e-5
    assert len(calls) == (0 if "cache_implementation" in options else 8)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, calls, reentrant):
    stock = stock_model(device=device).train()
    ours = enabled(stock)
    ours.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    assert_equal(ours, stock, input_ids=tokens(device=device), attention_mask=padding(device))
    assert len(calls) == 4


@pytest.mark.parametrize("batch", ["plain", "padded", "packed"])
def test_no_tensor_grows_faster_than_the_length(batch):
    model, sizes = enabled(stock_model(hidden_size=8, head_dim=4)), []
    for length in (512, 1024):
        places = torch.arange(length)[None]
        extra = {"plain": {}, "padded": {"attention_mask": places > 9}, "packed": {"position_ids": places % 500}}
        with Largest() as largest:
            model.model(tokens(1, length), **extra[batch]).last_hidden_state.sum().backward()
        sizes.append(largest.elements)
    assert sizes[1] <= 2 * sizes[0]


@pytest.mark.parametrize("in_config", [False, True])
def test_output_attentions(calls, in_config):
    stock = stock_model(output_attentions=in_config)
    ours, keywords = enabled(stock), {} if in_config else {"output_attentions": True}
    got, expected = (model(tokens(), **keywords).attentions for model in (ours, stock))
    assert len(got) == 2 and all(map(torch.equal, got, expected))
    assert not calls and "output_attentions" in row_of(ours).reason
    ours(tokens(), output_attentions=False, output_hidden_states=True)  # The hooks that record are still there.
    assert len(calls) == 2


def test_dropout(calls):
    stock = stock_model(attention_dropout=0.5).train()
    ours, logits = enabled(stock), []
    for model in (stock, ours):
        torch.manual_seed(1)
        logits.append(model(tokens(), padding()).logits)
    assert torch.equal(*logits) and not calls and "dropout" in row_of(ours).reason
    ours.eval()(tokens())
    assert len(calls) == 2


def test_a_mask_of_ones_own(calls):
    stock, mask = stock_model(), torch.randn(2, 1, 24, 24)
    ours = enabled(stock)
    assert torch.equal(ours(tokens(), mask).logits, stock(tokens(), mask).logits)
    assert not calls and "whole tensor" in row_of(ours).reason


def test_a_registered_mask_function_is_used(monkeypatch, calls):
    def biased(**request):
        return transformers.masking_utils.eager_mask(**request) - torch.arange(24)

    monkeypatch.setitem(transformers.AttentionMaskInterface._global_mapping, "eager", biased)
    stock = stock_model()
    assert torch.equal(enabled(stock)(tokens()).logits, stock(tokens()).logits) and not calls


def test_a_decoder_that_looks_both_ways(calls):
    stock = stock_model()
    stock.config.is_causal = False
    assert torch.equal(enabled(stock)(tokens(), padding()).logits, stock(tokens(), padding()).logits) and not calls


def test_hooks_see_the_weights_and_the_mask(calls):
    stock = stock_model()
    ours, seen = enabled(stock), []

    def change_mask(layer, args, kwargs):
        mask = kwargs["attention_mask"]
        seen.extend([mask.clone(), mask[:, :, 3], mask == 0, F.relu(-mask), torch.cat([mask, mask]), 1 + mask])
        seen.extend([copy.deepcopy(mask), pickle.loads(pickle.dumps(mask)), mask.to("cpu", torch.float64).sum()])
        return args, kwargs | {"attention_mask": mask - torch.arange(24)}

    for model in (stock, ours):
        model.model.layers[0].self_attn.register_forward_hook(lambda layer, args, out: seen.append(out[1]))
        model.model.layers[1].register_forward_pre_hook(change_mask, with_kwargs=True)
        seen.append(model(tokens(), padding()).logits)
    assert all(map(torch.equal, seen[:11], seen[11:])) and len(seen) == 22
    assert not calls and "a hook may read" in hub_kernels.report(ours)[0].reason


def test_a_device_map(calls):
    from accelerate import cpu_offload

    stock = stock_model()
    ours = cpu_offload(enabled(stock), "cpu")
    assert error(ours(tokens(), padding()).logits, stock(tokens(), padding()).logits) < 1e-5 and len(calls) == 2


def test_a_replaced_function_gets_the_weights(monkeypatch, calls):
    ours, weights = enabled(stock_model()), []
    wrapped = gpt_oss.eager_attention_forward

    def recording(*args, **kwargs):
        weights.append(wrapped(*args, **kwargs)[1])
        return wrapped(*args, **kwargs)

    monkeypatch.setattr(gpt_oss, "eager_attention_forward", recording)
    ours(tokens())
    assert [one.shape for one in weights] == [(2, 4, 24, 24)] * 2 and not calls
    hub_kernels.enable(ours.model.layers[0].mlp, kernels="moe")
    assert gpt_oss.eager_attention_forward is recording


def test_small_calls_and_float64_run_stock_code(monkeypatch, calls):
    ours = enabled(stock_model("granite_swa"))
    ours.double()(tokens())
    assert not calls and "16 and 32 bits" in row_of(ours).reason
    monkeypatch.setattr(forward, "_LEAST_ON_CPU", 2 * 4 * 24 * (24 + 16))
    ours.float()(tokens(length=20))
    assert not calls and "small ones" in row_of(ours).reason
    ours(tokens())
    assert len(calls) == 2


@pytest.mark.parametrize("family", ["gpt_oss", "granite_swa"])
def test_with_all_other_kernels(device, calls, family):
    exact = stock_model(family, device, num_attention_heads=32).bfloat16().float()
    stock, ours = copy.deepcopy(exact).bfloat16(), copy.deepcopy(exact).bfloat16()
    hub_kernels.enable(ours)
    inputs = {"input_ids": tokens(device=device), "attention_mask": padding(device)}
    assert_as_good_as(*(outcome(model, **inputs) for model in (ours, stock, exact)))
    assert len(calls) == 2
    ours(**inputs, output_attentions=True)
    rows = {row.kernel: row.reason for row in hub_kernels.report(ours) if row.layer.endswith("Attention")}
    assert "attention" in ours._kernel_slot.kernels_of_model()
    assert rows == {"attention": "some calls: output_attentions is set", "rowwise": ""}


def test_switching(everywhere, calls, tmp_path):
    model = stock_model()
    expected = model(tokens()).logits
    assert "call enable(model)" in row_of(model).reason
    hub_kernels.enable()
    assert error(model(tokens()).logits, expected) < 1e-5 and len(calls) == 2
    hub_kernels.disable(model.model.layers[0])
    assert error(model(tokens()).logits, expected) < 1e-5 and len(calls) == 3
    hub_kernels.disable()
    assert torch.equal(model(tokens()).logits, expected) and len(calls) == 3

    enable_without_a_trace(model, tmp_path)
    model.config._attn_implementation = "flex_attention"
    assert row_of(model)[2:] == (None, "the config has attn_implementation='flex_attention'")


@pytest.mark.parametrize("batch", ["plain", "padded", "packed"])
def test_compile(device, batch):
    stock = stock_model("granite_swa", device).train()
    ours, graphs = enabled(stock), []
    positions = torch.arange(24, device=device)[None] % 10
    extra = {"plain": {}, "padded": {"attention_mask": padding(device)}, "packed": {"position_ids": positions}}

    def backend(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return graph

    torch.compiler.reset()
    ours.compile(fullgraph=True, backend=backend)
    assert_equal(ours, stock, input_ids=tokens(device=device), use_cache=False, **extra[batch])
    (graph,) = graphs
    assert (".attend." in graph) == (batch != "packed") == (row_of(ours).reason == "")


def test_compiled_layers(device):
    stock = stock_model("granite_swa", device)
    ours = enabled(stock)
    torch.compiler.reset()
    for layer in ours.model.layers:
        layer.compile(fullgraph=True, backend="eager")
    assert_equal(ours, stock, input_ids=tokens(device=device), attention_mask=padding(device), use_cache=False)
    assert row_of(ours)[2:] == ("attention", "")


@pytest.mark.gpu
@torch.no_grad()
def test_a_cuda_graph(calls):
    ours, ids = enabled(stock_model("granite_swa", "cuda").bfloat16()), tokens(device="cuda")
    expected, graph = ours(ids.flip(1), use_cache=False).logits, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = ours(ids, use_cache=False).logits
    ids.copy_(ids.flip(1))
    graph.replay()
    assert torch.equal(logits, expected) and len(calls) == 4


def attention(module, query, key, value, attention_mask, scaling, dropout=0.0, **kwargs):
    scores = query @ key.repeat_interleave(2, 1).mT * scaling
    scores = CHANGE(scores, module, kwargs.get("bias")) + attention_mask
    sinks = module.sinks[:, None, None].expand(*scores.shape[:3], 1)
    weights = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
    return (weights @ value.repeat_interleave(2, 1)).transpose(1, 2), weights


CHANGE = None


@pytest.mark.parametrize(
    ("change", "is_taken"),
    [
        (lambda scores, layer, bias: scores, True),
        (lambda scores, layer, bias: scores * 1.01, False),
        (lambda scores, layer, bias: (scores / 50).tanh() * 50, False),
        (lambda scores, layer, bias: scores * getattr(layer, "temperature", 1), False),
        (lambda scores, layer, bias: scores if bias is None else scores + bias, False),
    ],
)
def test_the_probe(monkeypatch, change, is_taken):
    monkeypatch.setitem(globals(), "CHANGE", change)
    assert adapter.is_sink_attention.__wrapped__(attention, True) == is_taken
