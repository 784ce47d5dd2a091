"""Tiny models whose recurrent layers have a gated delta rule, or only a convolution."""

import copy
import functools

import pytest
import torch
import transformers

import hub_kernels

from .causal import _INDEXED, _MIXED, tiny_causal
from .compare import error

_GROUPED = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_value_head_dim": 8}
_CONV = {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
# Every key and every expert is chosen, so that no tie and no rounding changes a choice.
_QWEN4 = _INDEXED | _GROUPED | {"indexer_budget": 128, "num_experts_per_tok": 6, "experts_implementation": "eager"}
CHANGES = {
    "qwen3_5_text": _GROUPED,
    "qwen3_next": _GROUPED | {"mlp_only_layers": [0, 1]},
    "olmo_hybrid": _MIXED | _GROUPED,
    "kimi_linear": {"first_k_dense_replace": 2},
    "lfm2": _CONV,
    "lfm3": {"layer_types": _CONV["layer_types"]},  # whose convolution is wider
    "qwen4_exp_text": _QWEN4,
}
# One of each way to project the operands, and LFM2.
each_layout = pytest.mark.parametrize("name", list(CHANGES)[:5])


@torch.no_grad()
def new_model(name, **changes):
    """Its states last for tens of tokens. Each value is exact in bfloat16."""
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip("this release lacks the family")
    model = tiny_causal(name, "eager", **CHANGES.get(name, {}) | changes)
    for path, weight in model.named_parameters():
        if path.endswith(("A_log", "dt_bias")):
            weight.uniform_(-2, -1)
        elif path.endswith(("conv1d.weight", "conv.weight")):
            weight.normal_(std=0.5)
    model.generation_config.eos_token_id = None
    return model.bfloat16().float().eval()


_built = functools.cache(new_model)


def stock(name="qwen3_5_text"):
    return copy.deepcopy(_built(name))


def switched(model, device="cpu", dtype=None):
    model = copy.deepcopy(model).to(device, dtype or (torch.float32 if device == "cpu" else torch.bfloat16))
    hub_kernels.enable(model, kernels=["delta", "ssm"])
    return model


def layers_of(model):
    return [one for one in model.modules() if any(isinstance(child, torch.nn.Conv1d) for child in one.children())]


def rows_of(model):
    names = {type(layer).__name__ for layer in layers_of(model)}
    return [(row.kernel, row.reason) for row in hub_kernels.report(model) if row.layer.split(".")[0] in names]


def states_of(cache):
    layers = {at: layer for at, layer in enumerate(cache.layers) if hasattr(layer, "conv_states")}
    tables = {
        (kind, at): getattr(one, kind) for at, one in layers.items() for kind in ("conv_states", "recurrent_states")
    }
    return {name: table[0] for name, table in tables.items() if table[0] is not None}


def assert_like_stock(run, model, device, run_stock=None, dtype=None):
    """`run(model)` gives tensors by name. In bfloat16 the bound follows the error of stock code in that dtype."""
    ours, run_stock = switched(model, device, dtype), run_stock or run
    got, expected = run(ours), run_stock(copy.deepcopy(model))
    assert rows_of(ours) and all(kernel and not reason for kernel, reason in rows_of(ours)), rows_of(ours)
    assert got.keys() == expected.keys()
    rounded = None if ours.dtype == torch.float32 else run_stock(copy.deepcopy(model).bfloat16())
    for name, exact in expected.items():
        bound = 5e-5 if rounded is None else min(3e-2 + 3 * error(rounded[name], exact), 0.3)
        assert got[name].shape == exact.shape and error(got[name].cpu(), exact) <= bound, name
