"""A row that ends early goes on, in its next turn, as it would alone."""

import copy

import pytest
import torch
import torch.nn.functional as F

from ..integrations.mamba2_models import cache_keyword
from .cases import CACHE, assert_near, forcing, generate, pair, prompt

END, PADDING = 41, 0


def first_turn(model, device, end):
    """The rows end after 2, 7 and all 12 tokens."""
    inputs = prompt(device, paddings=(0, 3, 1))
    tokens = torch.randint(2, 40, (3, 19), generator=torch.Generator().manual_seed(5)).to(device)
    tokens[0, 8] = tokens[1, 13] = end
    out = generate(model, inputs, logits_processor=[forcing(tokens)], eos_token_id=end, pad_token_id=PADDING)
    mask = F.pad(inputs["attention_mask"], (0, 12), value=1)
    mask[0, 9:] = mask[1, 14:] = 0
    return out, mask


@pytest.mark.parametrize("name", ["granitemoehybrid", "falcon_h1", "mamba2", "qwen3_5_text"])
@pytest.mark.parametrize(("end", "hides_end"), [(END, False), (PADDING, True)])
def test_padding_that_the_next_mask_hides_does_not_count(name, end, hides_end, device, dtype, seen):
    stock, ours = pair(name, device, dtype)
    out, mask = first_turn(ours, device, end)
    if hides_end:
        mask[0, 8] = mask[1, 13] = 0
    reply = prompt(device, 4, (0, 2, 1), seed=2)
    ids, mask = torch.cat([out.sequences, reply["input_ids"]], 1), torch.cat([mask, reply["attention_mask"]], 1)
    seen_before = 18 if name == "mamba2" else 0  # In transformers 5.17, this family takes only the new tokens.
    inputs = {"input_ids": ids[:, seen_before:], "attention_mask": mask, cache_keyword(ours): copy.deepcopy(out[CACHE])}
    got = generate(ours, inputs, max_new_tokens=3)
    sequences = torch.cat([ids, got.sequences[:, -3:-1]], 1)
    assert seen.launches == 8 + 2
    for row, shown in enumerate(F.pad(mask, (0, 2), value=1).bool()):
        with torch.no_grad():
            alone = stock(sequences[row, shown][None]).logits[0, -3:]
        assert_near(torch.stack(got.logits)[:, row], alone, dtype)


def test_padding_that_it_shows_counts_as_in_stock(device, dtype, seen):
    logits = []
    for model in pair("granitemoehybrid", device, dtype):
        out, mask = first_turn(model, device, END)
        mask[:, 7:] = 1
        logits += generate(
            model, {"input_ids": out.sequences, "attention_mask": mask}, max_new_tokens=1, **{CACHE: out[CACHE]}
        ).logits
    assert_near(logits[1], logits[0], dtype)
