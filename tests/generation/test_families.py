"""Families whose attention or cache is unusual are replayed rightly, or say why they are not."""

import pytest

from .cases import assert_like_stock, pair, prompt, reason_of

REPLAYED = {
    "gemma2": "a cap on the scores",
    "deepseek_v2": "keys that are computed from the cache",
    "qwen3_5_text": "the delta rule, and positions with several axes",
    "lfm2": "a convolution's state alone",
    "gpt2": "learned positions, and a view of the mask",
    "phi3": "its own preparation of the inputs",
    "nemotron_h": "layers without any state",
}
EAGER = {
    "bloom": "reads the attention mask itself",
    "dbrx": "a tensor's values",
    "doge": "a mask or a bias of its own",
    "gpt_neo": "does not go through transformers' interface",
}


@pytest.mark.parametrize("family", REPLAYED)
def test_replayed(family, device, dtype, seen):
    stock, ours = pair(family, device, dtype)
    assert_like_stock(ours, stock, prompt(device))
    assert seen.launches == 8, reason_of(ours)


@pytest.mark.cpu_only
@pytest.mark.parametrize("family", EAGER)
def test_eager(family, device, dtype, seen):
    stock, ours = pair(family, device, dtype)
    assert_like_stock(ours, stock, prompt(device))
    assert not seen.launches and EAGER[family] in reason_of(ours)
