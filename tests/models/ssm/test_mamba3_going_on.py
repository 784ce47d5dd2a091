"""However `generate` ends, going on from its cache equals starting again from the sequences that it returned."""

import copy
from unittest import mock

import pytest
import torch
from transformers import GenerationMixin

from hub_kernels.models import Mamba3Cache, Mamba3CacheLayer, Mamba3Decoder

from .cases import assert_near, small_model, tokens

PAD = 0
OPTIONS = {"max_new_tokens": 7, "pad_token_id": PAD, "suppress_tokens": [PAD]}


def prompt(device):
    ids = tokens(3, 6, device=device)
    ids[1, :2] = PAD
    return ids


def ending(name, model, ids):
    free = model.generate(ids, **OPTIONS)[:, ids.shape[1] :].tolist()
    return (
        OPTIONS
        | {
            "length": {},
            "one token": {"max_new_tokens": 1},
            "some rows": {"eos_token_id": free[0][1]},
            "all rows": {"eos_token_id": [free[0][0], free[1][3], free[2][3]]},
            "criteria": {
                "stopping_criteria": [lambda rows, _: rows.new_full((3,), rows.shape[1] > 9, dtype=torch.bool)]
            },
            "streaming": {"eos_token_id": free[0][1], "streamer": mock.Mock()},
            "static": {"eos_token_id": free[0][1], "cache_implementation": "static", "disable_compile": True},
        }[name]
    )


def cache_of(output):
    return next(value for value in output.values() if isinstance(value, Mamba3Cache))


@torch.no_grad()
def assert_goes_on(model, sequences, cache):
    """Both with the padding hidden, and with that after the prompt taken for tokens."""
    whole = torch.cat([sequences, tokens(len(sequences), 2, device=sequences.device, seed=1)], 1)
    hiding = whole != PAD
    for mask in (hiding, hiding | (torch.arange(whole.shape[1], device=whole.device) >= 6)):
        got = model(whole[:, -3:], mask, cache=copy.deepcopy(cache)).logits
        assert_near(got, model(whole, mask).logits[:, -3:], model.dtype)


@pytest.mark.parametrize("name", ["length", "one token", "some rows", "all rows", "criteria", "streaming", "static"])
def test_every_ending(device, name):
    model, ids = small_model(device), prompt(device)
    options = ending(name, model, ids)
    output = model.generate(ids, return_dict_in_generate=True, **options)
    assert (output.sequences[:, 6:-1] == PAD).any() == ("eos_token_id" in options)
    assert_goes_on(model, output.sequences, cache_of(output))


@pytest.mark.cpu_only
def test_a_conversation_whose_rows_end_early_in_each_turn(device):
    model, ids = small_model(), prompt(device)
    cache = Mamba3Cache(model.config)
    for turn in range(3):
        options = ending("some rows", model, ids)
        expected = model.generate(ids, **options)
        assert torch.equal(model.generate(ids, cache=cache, **options), expected)
        ids = torch.cat([expected, tokens(3, 2, seed=turn)], 1)
    several = OPTIONS | {"do_sample": True, "top_k": 1, "num_return_sequences": 2}
    assert torch.equal(model.generate(ids, cache=cache, **several), model.generate(ids, **several))


def test_the_decoder_goes_on_too(device):
    model, ids = small_model(device), prompt(device)
    decoder = Mamba3Decoder(model, 3)
    sequences = decoder.generate(ids, **ending("some rows", model, ids))
    assert_goes_on(model, sequences, decoder.cache)
    whole = torch.cat([sequences, tokens(3, 1, device=device)], 1)
    decoder(sequences[:, -1:], sequences != PAD)
    assert_near(decoder(whole[:, -1:]), model(whole, whole != PAD).logits[:, -1], model.dtype)


def test_a_rank_that_waits_for_others_feeds_its_cache_nothing(device, monkeypatch):
    waits = iter([True, True, False])
    monkeypatch.setattr(GenerationMixin, "_has_unfinished_sequences", lambda _, done, *a, **k: not done or next(waits))
    model, ids = small_model(device), prompt(device)
    output = model.generate(ids, synced_gpus=True, return_dict_in_generate=True, **OPTIONS)
    assert cache_of(output).get_seq_length() == 12
    assert_goes_on(model, output.sequences, cache_of(output))


@torch.no_grad()
def test_after_beam_search_the_cache_is_refused_until_it_is_reset():
    model, ids = small_model(), tokens(1, 6)
    decoder, options = Mamba3Decoder(model, 3), {"max_new_tokens": 4, "num_beams": 3, "num_return_sequences": 3}
    sequences = decoder.generate(ids, **options)
    returned = cache_of(model.generate(ids, return_dict_in_generate=True, **options))
    for call in (
        lambda: decoder(sequences[:, -1:]),
        lambda: model(sequences[:, -1:], cache=returned),
        lambda: model.generate(sequences, cache=returned, max_new_tokens=1),
    ):
        with pytest.raises(ValueError, match="beam search"):
            call()
    returned.reset()
    assert_near(model(sequences, cache=returned).logits, model(sequences).logits)


@pytest.mark.parametrize("use", ["step", "scan", "gradients", "reset", "select"])
def test_a_cache_from_inference_mode_works_outside_it(device, use):
    model, ids = small_model(device), tokens(2, 8, device=device)
    with torch.inference_mode():
        cache = Mamba3Cache(model.config)
        model(ids[:, :5], cache=cache)
    if use == "reset":
        cache.reset()
    if use == "select":
        cache.batch_select_indices(torch.tensor([1, 0]))
        ids = ids.flip(0)
    new = {"step": slice(5, 6), "reset": slice(0, 8)}.get(use, slice(5, 8))
    with torch.set_grad_enabled(use == "gradients"):
        logits = model(ids[:, new], cache=cache).logits
    assert_near(logits, model(ids).logits[:, new], model.dtype)
    assert cache.get_seq_length() == new.stop


@torch.no_grad()
def test_so_do_a_mixers_state_and_a_decoder(device):
    model, ids, memory = small_model(device), tokens(2, 8, device=device), Mamba3CacheLayer()
    mixer, hidden = model.backbone.layers[0].mixer, torch.randn(2, 4, 32, device=device, dtype=model.dtype)
    with torch.inference_mode():
        mixer(hidden[:, :3], cache=memory)
        decoder = Mamba3Decoder(model, 2)
        expected = decoder.generate(ids, max_new_tokens=3)
    assert_near(mixer(hidden[:, 3:], cache=memory), mixer(hidden)[:, 3:], model.dtype)
    assert torch.equal(decoder.generate(ids, max_new_tokens=3), expected)
