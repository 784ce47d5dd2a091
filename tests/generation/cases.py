"""Small models, prompts, and the comparison of a switched model's `generate` with stock's."""

import copy
import functools

import torch

import hub_kernels
from hub_kernels.integrations.compat import cache_name

from ..integrations import mamba2_models
from ..integrations.causal import tiny_causal
from ..integrations.compare import error
from ..models.ssm.cases import small_model

CACHE = cache_name()
NEW_TOKENS = 12
EAGER_CALLS = 4  # in a model's first call: the prompt's, and three steps

_GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2}
_BUILDERS = {
    "llama": lambda: tiny_causal("llama", **_GROUPED),
    "qwen3_moe": lambda: tiny_causal("qwen3_moe", **_GROUPED),
    "gpt_oss": lambda: tiny_causal("gpt_oss", sliding_window=5, **_GROUPED),
    "granitemoehybrid": lambda: mamba2_models.new_model("granitemoehybrid"),
    "falcon_h1": lambda: mamba2_models.new_model("falcon_h1"),
    "mamba2": lambda: mamba2_models.new_model("mamba2", time_step_limit=(0.0, 1e4)),
    "mamba3": lambda: small_model(),
}
MODELS = list(_BUILDERS)
_DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
_BUILDERS["square llama"] = lambda: tiny_causal("llama")
_BUILDERS["dynamic llama"] = lambda: tiny_causal("llama", rope_parameters=_DYNAMIC, max_position_embeddings=13)


@functools.cache
def _built(name):
    model = _BUILDERS[name]() if name in _BUILDERS else tiny_causal(name)
    model.generation_config.eos_token_id, model.generation_config.pad_token_id = None, 0
    return model.eval()


def pair(name, device, dtype):
    """A stock model, and a switched one with the same weights."""
    stock = copy.deepcopy(_built(name)).to(device, dtype)
    ours = copy.deepcopy(stock)
    hub_kernels.enable(ours)
    return stock, ours


def prompt(device, length=7, paddings=(0, 3), seed=0):
    ids = torch.randint(2, 40, (len(paddings), length), generator=torch.Generator().manual_seed(seed))
    mask = (torch.arange(length) >= torch.tensor(paddings)[:, None]).long()
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


def generate(model, inputs, **options):
    torch.manual_seed(1)
    usual = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    return model.generate(**inputs, **usual | options)


def forcing(sequences):
    """In 16 bits, one near tie would part two models for good."""

    def force(tokens, scores):
        return torch.full_like(scores, -torch.inf).scatter_(1, sequences[:, tokens.shape[1], None], 0.0)

    return force


def assert_like_stock(ours, stock, inputs, options=dict):
    """In fp32 token for token, and in 16 bits by the logits on stock's tokens. `options()` is called for each side."""
    expected = generate(stock, inputs, **options())
    forced = {} if stock.dtype == torch.float32 else {"logits_processor": [forcing(expected.sequences)]}
    got = generate(ours, inputs, **options() | forced)
    assert torch.equal(got.sequences, expected.sequences)
    assert_near(torch.stack(got.logits), torch.stack(expected.logits), stock.dtype)
    return got, expected


def assert_near(got, expected, dtype):
    """In 16 bits a router's near tie may send a token elsewhere, so there the last tenth of the rows is not judged."""
    errors = torch.tensor([error(*rows) for rows in zip(got.flatten(0, -2), expected.flatten(0, -2), strict=True)])
    assert errors.max() < 2e-4 if dtype == torch.float32 else errors.quantile(0.9) < 4e-2


def reason_of(model):
    (row,) = (row for row in hub_kernels.report(model) if row.layer.endswith(".generate"))
    return row.reason
