"""With replayed steps, `generate` gives what it gives in stock."""

import copy

import pytest
import tokenizers
import torch
import transformers

import hub_kernels
from hub_kernels.integrations.generation import shelf

from ..integrations.compare import error
from .cases import (
    CACHE,
    EAGER_CALLS,
    MODELS,
    NEW_TOKENS,
    assert_like_stock,
    assert_near,
    generate,
    pair,
    prompt,
    reason_of,
)

REPLAYS = NEW_TOKENS - EAGER_CALLS


@pytest.mark.parametrize("name", MODELS)
def test_one_graph_serves_prompts_of_any_length_and_padding(name, device, dtype, seen):
    stock, ours = pair(name, device, dtype)
    assert_like_stock(ours, stock, prompt(device))
    assert (seen.captures, seen.launches) == (1, REPLAYS), reason_of(ours)
    with torch.inference_mode():
        assert_like_stock(ours, stock, prompt(device, 3, (2, 0), seed=1))
    assert (seen.captures, seen.launches, reason_of(ours)) == (1, REPLAYS + NEW_TOKENS - 1, "")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "mamba3"])
def test_float32_on_a_gpu_token_for_token(name, device, seen):
    stock, ours = pair(name, device, torch.float32)
    assert_like_stock(ours, stock, prompt(device), lambda: {"do_sample": True})
    assert seen.launches == REPLAYS, reason_of(ours)


@pytest.mark.parametrize("name", ["gpt_oss", "granitemoehybrid"])
def test_memory_follows_the_tokens_made(name, device, dtype, seen, small_rings):
    stock, ours = pair(name, device, dtype)

    def options():
        return {"max_new_tokens": 2**40, "stopping_criteria": [lambda ids, scores: ids[:, 0] * 0 + ids.shape[1] >= 30]}

    assert_like_stock(ours, stock, prompt(device), options)
    assert seen.captures == 3
    ((step, _),) = ours._kernel_slot.kept[shelf.Shelf]._steps.values()
    assert [ring.capacity for ring in step.twin.rings.values()] == ([5, 36] if name == "gpt_oss" else [36])


@pytest.mark.parametrize("name", ["gpt_oss", "falcon_h1", "mamba3"])
@pytest.mark.parametrize("is_kept", [False, True])
def test_going_on_from_a_returned_cache(name, device, dtype, seen, is_kept, monkeypatch):
    monkeypatch.setattr(shelf, "_MOST_SHARE", 0.5 if is_kept else 0)
    (stock, ours), inputs = pair(name, device, dtype), prompt(device)
    got, expected = assert_like_stock(ours, stock, inputs)
    generate(ours, prompt(device, seed=1))  # The same graph writes other keys.
    assert seen.captures == (1 if is_kept else 2)
    assert type(got[CACHE]) is type(expected[CACHE]) and vars(got[CACHE]).keys() == vars(expected[CACHE]).keys()

    ids = torch.cat([got.sequences, inputs["input_ids"][:, -2:]], 1)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, NEW_TOKENS + 2), value=1)
    caches = iter([expected[CACHE], got[CACHE]])
    assert_like_stock(ours, stock, {"input_ids": ids, "attention_mask": mask}, lambda: {CACHE: next(caches)})


def test_an_end_is_noticed_although_the_next_step_has_run(device, dtype, seen):
    (_, ours), inputs = pair("gpt_oss", device, dtype), prompt(device, paddings=(0,))
    generate(ours, inputs)
    whole = generate(ours, inputs, max_new_tokens=30, do_sample=True, temperature=5.0)
    tokens = whole.sequences[0, 7:].tolist()
    count = next(count for count in range(8, 30) if tokens[count - 1] not in tokens[: count - 1])
    seen.launches = 0
    ended = generate(ours, inputs, max_new_tokens=30, do_sample=True, temperature=5.0, eos_token_id=tokens[count - 1])
    assert seen.launches == count - (device == "cpu") and torch.equal(ended.sequences, whole.sequences[:, : 7 + count])
    assert ended[CACHE].get_seq_length() == 6 + count
    with torch.no_grad():
        logits = ours(ended.sequences[:, -1:], **{CACHE: ended[CACHE]}).logits
    assert_near(logits[:, 0], whole.logits[count], dtype)


class Collector(transformers.generation.BaseStreamer):
    def __init__(self):
        self.tokens = []

    def put(self, value):
        self.tokens.append(value.view(len(value), -1))

    def end(self):
        self.tokens = torch.cat(self.tokens, 1)


def test_sampling_draws_the_same_numbers(device, dtype, seen):
    """The scores are made equal on both sides, so that 16 bits give the same tokens too."""
    (stock, ours), results = pair("llama", device, dtype), []
    for model in (stock, ours):
        options = {"do_sample": True, "top_k": 20, "repetition_penalty": 1.3, "output_scores": True}
        flat = [] if dtype == torch.float32 else [lambda ids, scores: torch.zeros_like(scores)]
        out = generate(model, prompt(device), logits_processor=flat, streamer=(streamer := Collector()), **options)
        assert torch.equal(streamer.tokens, out.sequences.cpu())
        results.append((out.sequences, torch.stack(out.scores), torch.rand(3, device=device)))
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-4)
    assert seen.launches == REPLAYS


@pytest.mark.parametrize("name", ["gpt_oss", "granitemoehybrid"])
def test_beams(name, device, dtype, seen):
    stock, ours = pair(name, device, dtype)
    scores = torch.randn(NEW_TOKENS + 7, 6, 96, device=device)  # These alone choose the beams.
    options = {"num_beams": 3, "logits_processor": [lambda ids, _: scores[ids.shape[1]]]}
    got, expected = (generate(model, prompt(device), **options) for model in (ours, stock))
    assert torch.equal(got.sequences, expected.sequences) and (seen.captures, seen.launches) == (1, REPLAYS)
    assert_near(torch.stack(got.logits), torch.stack(expected.logits), dtype)


def test_beams_with_a_large_cache_capture_only_once(device, dtype, seen, monkeypatch):
    monkeypatch.setattr(shelf, "_MOST_SHARE", 0)
    _, ours = pair("llama", device, dtype)
    generate(ours, prompt(device), num_beams=2)
    assert seen.captures == 1 and "its cache is large" in reason_of(ours)


def test_a_callback_sees_the_cache_and_may_call_the_model(device, dtype, seen):
    (stock, ours), copies = pair("llama", device, dtype), []
    for model in (stock, ours):
        cache = transformers.DynamicCache(config=model.config)

        def look(ids, scores, cache=cache, model=model):
            if ids.shape[1] == 14:
                copies.append(copy.deepcopy(cache))
                model.generate(ids[:, :2], max_new_tokens=2)
            model(ids[:, -1:])
            return torch.zeros_like(scores).index_fill_(1, ids[0, :1] * 0 + ids.shape[1], 1.0)

        generate(model, prompt(device), logits_processor=[look], **{CACHE: cache})
        copies.append(cache)
    assert (seen.captures, seen.launches) == (1, REPLAYS + 1)
    for expected, got in zip(copies[:2], copies[2:], strict=True):
        assert type(got) is transformers.DynamicCache
        assert error(got.layers[1].values[:, :, 3:], expected.layers[1].values[:, :, 3:]) < 2e-2


def test_an_interrupted_call_leaves_a_whole_cache(device, dtype, seen):
    _, ours = pair("llama", device, dtype)
    cache = transformers.DynamicCache(config=ours.config)

    def interrupt(ids, scores):
        if ids.shape[1] == 15:
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt):
        generate(ours, prompt(device), logits_processor=[interrupt], **{CACHE: cache})
    assert seen.launches and type(cache) is transformers.DynamicCache and cache.layers[0].keys.shape[2] == 15


def test_embeddings_in_place_of_a_prompt(device, dtype, seen):
    (stock, ours), inputs = pair("llama", device, dtype), prompt(device)
    inputs["inputs_embeds"] = stock.get_input_embeddings()(inputs.pop("input_ids")).detach()
    assert_like_stock(ours, stock, inputs)
    assert seen.launches == REPLAYS, reason_of(ours)


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_flash_attention_gives_way_inside_a_step(name, device, dtype, seen, monkeypatch):
    """The package is not at hand, so plain attention stands in for it in the eager calls."""
    (stock, ours), eager_calls = pair(name, device, dtype), []

    def flash(q, k, v, mask, softmax_scale, sliding_window, s_aux, **_):
        eager_calls.append(q)
        options = {"window": sliding_window, "scale": softmax_scale, "key_mask": None if mask is None else mask.bool()}
        return hub_kernels.ops.sink_attention(*(one.transpose(1, 2) for one in (q, k, v)), s_aux, **options).transpose(
            1, 2
        )

    monkeypatch.setattr(transformers.integrations.flash_attention, "_flash_attention_forward", flash)
    ours.config._attn_implementation_internal = "flash_attention_2"
    assert_like_stock(ours, stock, prompt(device))
    assert (seen.launches, len(eager_calls)) == (REPLAYS, 2 * EAGER_CALLS), reason_of(ours)


def test_a_pipeline(device, dtype, seen):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(96)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    texts = [
        transformers.pipeline("text-generation", model, tokenizer=tokenizer, device=device)(
            "w3 w4 w5", max_new_tokens=NEW_TOKENS, do_sample=False
        )
        for model in pair("llama", device, dtype)
    ]
    assert seen.launches == REPLAYS and (dtype != torch.float32 or texts[0] == texts[1])


def test_a_short_call_captures_nothing(device, dtype, seen):
    generate(pair("llama", device, dtype)[1], prompt(device), max_new_tokens=6)
    assert not seen.captures


@pytest.mark.parametrize(("name", "shares"), [("llama", [3, 1, 2, 1]), ("qwen3_moe", [3, 1, 1])])
def test_products_of_one_input_share_a_launch(name, shares, device, dtype, seen, monkeypatch):
    few_rows, counts = hub_kernels.get_kernel("gemm", device=device).few_rows, []
    linears = few_rows.linears
    monkeypatch.setattr(few_rows, "linears", lambda x, layers: counts.append(len(layers)) or linears(x, layers))
    generate(pair(name, device, dtype)[1], prompt(device))
    captured = [*shares, *shares, 1]
    assert counts == [1] * sum(captured) + captured


@pytest.mark.parametrize(("name", "count"), [("llama", 2), ("gpt_oss", 2), ("granitemoehybrid", 1)])
def test_attention_runs_on_our_kernel(name, count, device, dtype, seen, monkeypatch):
    kernel, calls = hub_kernels.get_kernel("attention", device=device), []
    op = kernel.decode_attention
    monkeypatch.setattr(kernel, "decode_attention", lambda *args, **options: calls.append(args) or op(*args, **options))
    generate(pair(name, device, dtype)[1], prompt(device))
    assert len(calls) == 2 * count and all(k is not None for _, k, *_ in calls)
