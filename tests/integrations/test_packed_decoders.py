"""A packed batch gives each sequence the results that it gets from stock code alone, in any decoder."""

import copy
import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.masking_utils import flash_attention_mask

import hub_kernels
from hub_kernels.integrations.packing import adapter, keywords

from ..harness import HUNG_SECONDS
from .compare import error
from .families import VOCABULARY, tiny_config, tiny_model, tokens
from .mamba2_models import CONFIGS, cache_keyword, stock

pytestmark = pytest.mark.filterwarnings("ignore:enable switched no layer")

LENGTHS = (7, 1, 12, 4)
MARKS = {
    "position_ids": {},
    "seq_idx": {"return_position_ids": False, "return_seq_idx": True},
    "cu_seq_lens": {"return_position_ids": False, "return_flash_attn_kwargs": True},
    "all": {"return_seq_idx": True, "return_flash_attn_kwargs": True},
}
# Their masks are full, full and sliding, and chunked. GPT-2 has a table of positions.
DENSE = {
    "llama": {},
    "gemma3_text": {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "llama4_text": {"attention_chunk_size": 5, "moe_layers": [], "no_rope_layers": [1, 0]},
    "gpt2": {"n_embd": 32, "n_head": 2, "n_layer": 1, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
}
# Recurrent layers that stay on stock code. The heads of the last two don't pass keywords on.
WITHOUT_MARKS = {
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "mamba": {},
    "rwkv": {"use_cache": False},  # Its cache is updated in place, which spoils stock's gradients.
}


def decoder(name, attention="sdpa"):
    if name in DENSE | WITHOUT_MARKS:
        torch.manual_seed(0)
        config = tiny_config(transformers.CONFIG_MAPPING[name], **(DENSE | WITHOUT_MARKS)[name])
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
    else:
        model = stock(name)
    model.config._attn_implementation = "eager" if name in ("mamba", "mamba2", "rwkv") else attention
    return model


def enabled(model):
    """Qwen3-Next goes without `delta`, so that its recurrent layers are stock's."""
    model = copy.deepcopy(model)
    hub_kernels.enable(model, kernels=["moe", "rowwise"] if model.config.model_type == "qwen3_next" else None)
    return model


def sequences():
    return tokens(1, sum(LENGTHS)).split(LENGTHS, 1)


def collated(marks="position_ids"):
    return transformers.DataCollatorWithFlattening(**MARKS[marks])([{"input_ids": ids[0]} for ids in sequences()])


def alone(model, pieces):
    return torch.cat([model(ids).logits for ids in pieces], 1)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([one.grad.flatten() for one in model.parameters() if one.grad is not None])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", [*CONFIGS, *DENSE])
@torch.no_grad()
def test_every_mark_with_and_without_the_default_cache(name, attention):
    model = decoder(name, attention)
    expected, model = alone(model, sequences()), enabled(model)
    for marks in MARKS:
        for options in ({}, {"use_cache": False}, {"attention_mask": torch.ones(1, sum(LENGTHS), dtype=torch.long)}):
            assert error(model(**collated(marks), **options).logits, expected) < 2e-5, (marks, list(options))


@pytest.mark.parametrize("name", [*CONFIGS, "llama"])
def test_the_loss_and_its_gradients(name):
    model = decoder(name).train()
    loss = sum(F.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:], reduction="sum") for ids in sequences())
    loss = loss / (sum(LENGTHS) - len(LENGTHS))
    model, expected = enabled(model), gradients(model, loss)
    for marks, reentrant in (("position_ids", None), ("seq_idx", True), ("position_ids", False)):
        if reentrant is not None and model.supports_gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        got = model(**collated(marks)).loss
        assert error(got, loss) < 1e-5 and error(gradients(model, got), expected) < 5e-5, (marks, reentrant)


def padded():
    """Two rows of two sequences, with padding before, between and after them."""
    positions = torch.tensor([[0, 0, 0, 1, 2, 3, 4, 0, 1, 2], [0, 1, 2, 0, 0, 1, 2, 3, 0, 0]])
    mask = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 1, 1, 1, 1, 0, 0]]).bool()
    ids = tokens(2, 10)
    return (ids, mask), positions, ids[mask][None].split([5, 3, 3, 4], 1)


@pytest.mark.parametrize("name", ["mamba2", "bamba", "llama4_text"])
@torch.no_grad()
def test_rows_that_are_padded_too(name):
    model, ((ids, mask), positions, pieces) = decoder(name), padded()
    logits = enabled(model)(ids, attention_mask=mask, position_ids=positions).logits
    assert error(logits[mask], alone(model, pieces)[0]) < 2e-5


@pytest.mark.parametrize(("name", "static"), [("falcon_h1", False), ("gemma3_text", False), ("gpt2", True)])
@torch.no_grad()
def test_the_first_sequence_goes_on_from_a_cache(name, static):
    model, past = decoder(name), tokens(1, 6).flip(1)
    first, *others = sequences()
    expected, model = alone(model, [torch.cat([past, first], 1), *others])[:, 6:], enabled(model)
    cache = transformers.StaticCache(model.config, 40) if static else transformers.DynamicCache(config=model.config)
    model(past, **{cache_keyword(model): cache})
    assert error(model(**collated("seq_idx"), **{cache_keyword(model): cache}).logits, expected) < 2e-5


@pytest.mark.parametrize("name", ["bamba", "llama", "jamba"])
@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"cache_implementation": "static"}], ids=str)
def test_generation_is_not_taken_for_packing(name, options):
    model, mask = decoder(name), torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 0, 0, 1, 1], [1, 1, 1, 1, 0, 0]])
    options = options | {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    got, expected = (one.generate(tokens(3, 6), attention_mask=mask, **options) for one in (enabled(model), model))
    assert error(torch.stack(got.logits), torch.stack(expected.logits)) < 2e-5


@torch.no_grad()
def test_the_marks_are_read_once_and_a_batch_that_is_not_packed_gets_no_mask(monkeypatch):
    model, spy = enabled(decoder("falcon_h1")), mock.Mock(wraps=adapter.find_packing)
    monkeypatch.setattr(adapter, "find_packing", spy)
    model(**collated("all"))
    assert spy.call_count == 1
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as attend:
        model(tokens(1, 9), position_ids=torch.arange(9)[None], seq_idx=torch.zeros(1, 9))
    assert [call.kwargs["attn_mask"] for call in attend.call_args_list] == [None, None]


@torch.no_grad()
def test_other_models_and_threads_are_left_alone():
    model = decoder("llama")
    ours, ids, seen = enabled(model), tokens(1, sum(LENGTHS)), []
    leaking, expected = model(**collated()).logits, ours(ids).logits
    assert error(expected, model(ids).logits) < 2e-5

    def meanwhile(*_):
        hook.remove()
        thread = threading.Thread(target=lambda: seen.append(ours(ids).logits))
        thread.start()
        thread.join(HUNG_SECONDS)

    hook = ours.model.embed_tokens.register_forward_hook(meanwhile)
    assert error(ours(**collated()).logits, leaking) > 0.01
    assert torch.equal(seen[0], expected)
    with pytest.raises(IndexError):
        ours(**collated() | {"input_ids": ids + VOCABULARY})
    assert torch.equal(ours(ids).logits, expected)
    hub_kernels.disable(ours)
    assert torch.equal(ours(**collated()).logits, leaking)


@pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v4"])
@torch.no_grad()
def test_attention_with_an_index(family):
    model, batch, ((ids, mask), positions, pieces) = tiny_model(family).eval(), collated(), padded()
    ours = copy.deepcopy(model)
    hub_kernels.enable(ours, kernels="ssm")
    expected = [torch.cat([model(one)[0] for one in all_of], 1) for all_of in (sequences(), pieces)]
    assert error(ours(batch["input_ids"], position_ids=batch["position_ids"])[0], expected[0]) < 2e-5
    assert error(ours(ids, mask, positions)[0][mask], expected[1][0]) < 2e-5


@pytest.mark.parametrize("name", WITHOUT_MARKS)
def test_layers_that_take_no_marks(name):
    model, ((ids, mask), positions, pieces) = decoder(name), padded()
    ours, expected = enabled(model), alone(model, sequences())
    for marks in MARKS:
        logits = ours(**collated(marks)).logits
        assert error(logits, expected) < 2e-5, marks
    assert error(gradients(ours, logits.square().sum()), gradients(model, expected.square().sum())) < 5e-5
    logits = ours(ids, attention_mask=mask, position_ids=positions).logits
    assert error(logits[mask], alone(model, pieces)[0]) < 2e-5


@torch.no_grad()
def test_every_output_of_rows_is_packed_again():
    model, options = decoder("qwen3_next"), {"output_hidden_states": True, "output_router_logits": True}
    out, expected = enabled(model)(**collated(), **options), [model(ids, **options) for ids in sequences()]
    for name, axis in (("hidden_states", 1), ("router_logits", 0)):
        for got, *parts in zip(out[name], *(one[name] for one in expected), strict=True):
            assert got.shape == torch.cat(parts, axis).shape and error(got, torch.cat(parts, axis)) < 2e-5, name
    assert cache_keyword(model) not in out


@torch.no_grad()
def test_what_rows_refuse():
    model, length = enabled(decoder("qwen3_next", "eager")), sum(LENGTHS)
    for words, options in {
        "a cache": {cache_keyword(model): transformers.DynamicCache(config=model.config)},
        "an attention_mask": {"attention_mask": torch.zeros(1, 1, length, length)},
        "output_attentions": {"output_attentions": True},
    }.items():
        with pytest.raises(ValueError, match=f"got {words}"):
            model(**collated(), **options)


def test_stock_layers_stay_packed_only_with_their_packages_and_every_keyword(monkeypatch):
    scans, on_gpu = adapter.plan_of(enabled(decoder("qwen3_next")).model).run.args[0].scans, mock.MagicMock()
    on_gpu.__len__.return_value = 1
    monkeypatch.setattr(keywords.import_utils, "is_causal_conv1d_available", lambda: True)
    monkeypatch.setitem(keywords.SCANS, *scans, lambda: True)
    assert [marks for marks in MARKS if keywords.suit_packages(scans, collated(marks), on_gpu)] == ["all"]
    assert not keywords.suit_packages(scans, collated("all"), tokens(1))
    monkeypatch.setitem(keywords.SCANS, *scans, lambda: False)
    assert not keywords.suit_packages(scans, collated("all"), on_gpu)


@torch.no_grad()
def test_a_graph_of_rows_serves_plain_batches_and_refuses_packed_ones():
    model, batch = decoder("mamba"), {"input_ids": tokens(1, 3), "use_cache": False}
    torch.compiler.reset()
    compiled = torch.compile(enabled(model), fullgraph=True, backend="eager")
    assert error(compiled(**batch, position_ids=torch.tensor([[0, 1, 2]])).logits, model(**batch).logits) < 2e-5
    with pytest.raises(RuntimeError, match="one sequence a row in a graph"):
        compiled(**batch, position_ids=torch.tensor([[0, 1, 0]]))


def like_flash(module, q, k, v, mask, scaling=None, cu_seq_lens_q=None, max_length_q=None, **_):
    """As in transformers' flash attention, the bounds count through all rows, and only without a mask."""
    assert mask is None and cu_seq_lens_q.diff().max() == max_length_q
    pieces = (x.transpose(0, 1).flatten(1, 2).split(cu_seq_lens_q.diff().tolist(), 1) for x in (q, k, v))
    out = [F.scaled_dot_product_attention(*x, is_causal=True, scale=scaling) for x in zip(*pieces, strict=True)]
    return torch.cat(out, 1).transpose(0, 1).unflatten(0, (len(q), -1)), None


@torch.no_grad()
def test_flash_attention_gets_its_keywords(monkeypatch):
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "flash_attention_2", like_flash)
    assert transformers.AttentionMaskInterface()["flash_attention_2"] is flash_attention_mask
    model, ((ids, mask), positions, pieces) = decoder("granitemoehybrid"), padded()
    ours = enabled(model)
    ours.config._attn_implementation = "flash_attention_2"
    for marks in MARKS:
        assert error(ours(**collated(marks)).logits, alone(model, sequences())) < 2e-5, marks
    out = ours(ids, mask, positions)
    assert error(out.logits[mask], alone(model, pieces)[0]) < 2e-5
    with pytest.raises(ValueError, match="static or used one"):
        ours(ids, None, positions, getattr(out, cache_keyword(ours)))


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
def test_one_graph_serves_packed_and_plain_batches(training):
    model, batch = decoder("bamba").train(training), collated()
    ours = enabled(model)
    if training:
        ours.gradient_checkpointing_enable({"use_reentrant": False})
        batch["use_cache"] = False
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    with torch.set_grad_enabled(training):
        got, expected = compiled(**batch).logits, alone(model, sequences())
        assert error(got, expected) < 2e-5
        if training:
            assert error(gradients(ours, got.square().sum()), gradients(model, expected.square().sum())) < 5e-5
        with torch.compiler.set_stance("fail_on_recompile"):
            plain = compiled(**batch | {"position_ids": torch.arange(sum(LENGTHS))[None]}).logits
        assert error(plain, model(batch["input_ids"]).logits) < 2e-5


@torch.no_grad()
def test_a_graph_may_break_inside_the_model():
    model = decoder("llama")
    ours = enabled(model)
    ours.model.embed_tokens.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    torch.compiler.reset()
    assert error(torch.compile(ours, backend="eager")(**collated()).logits, alone(model, sequences())) < 2e-5


@pytest.mark.gpu
@pytest.mark.parametrize("attention", ["sdpa", "flex_attention"])
@torch.no_grad()
def test_on_a_gpu(attention):
    model, batch = decoder("llama"), {name: value.cuda() for name, value in collated().items()}
    ours = enabled(model).cuda()
    ours.config._attn_implementation = attention
    assert error(ours(**batch).logits.cpu(), alone(model, sequences())) < 5e-3
