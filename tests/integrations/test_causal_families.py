"""Every causal family of the installed transformers against its stock code, and how many layers are ours.

`pytest -s -k most` prints the counts that docs/transformers.md gives.
"""

import inspect
import re
from functools import cache
from unittest import mock

import pytest
import torch

import hub_kernels
from hub_kernels.integrations.layers.rope import inside
from hub_kernels.integrations.reporting import NO_KERNEL

from .causal import FAMILIES, assert_same_step, enabled, step, tiny_causal
from .families import tokens

pytestmark = [pytest.mark.filterwarnings("ignore:enable switched no layer"), pytest.mark.usefixtures("rowwise")]

PROMISED_ROUTERS = r"Qwen|GptOss|Deepseek(?!V4Hash)|Glm|Granite|Mixtral"  # a hash router chooses by a table


@cache
def kind_of(layer):
    """Unlike the adapters, this goes by names and source text."""
    name = layer.__name__
    if not layer.__module__.startswith("transformers.models."):
        return None
    if "RMSNorm" in name:
        return "norms"
    if name.endswith("MLP") and "self.gate" in "".join(inspect.getsourcelines(layer.__init__)[0]):
        return "MLPs"
    if re.search("Router$|TopKGating$|MoE.*Gate$", name):
        return "routers"
    if "Attention" in name or "Indexer" in name:
        methods = [inspect.unwrap(one) for one in vars(layer).values() if inspect.isfunction(one)]
        return (
            "ropes" if any(re.match("_?apply_rot", one) for code in methods for one in code.__code__.co_names) else None
        )
    return None


@torch.no_grad()
def decoded(model, ids):
    """The second token's logits come from a step on the cache."""
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    options["use_cache"] = model.config.model_type != "blt"  # Stock code can't make its cache.
    out = model.eval().generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)
    return {"decoded": torch.stack(out.logits)}


@cache
def compared(family):
    """For each kind of layer, the names of the classes that ran, with the reason if any call was stock's."""
    stock, ids, called, turned = tiny_causal(family), tokens(2, 12), set(), set()
    model, package = enabled(stock), hub_kernels.get_kernel("rowwise", device="cpu")
    for layer in stock.modules():
        layer.register_forward_pre_hook(lambda layer, _: called.add(type(layer)))
    expected, rope = step(stock, ids) | decoded(stock, ids), package.rope

    def spy(*args, **kwargs):
        turned.add(type(inside.attention))
        return rope(*args, **kwargs)

    with mock.patch.object(package, "rope", spy):
        got = step(model, ids) | decoded(model, ids)
    assert_same_step(got, expected)

    rows, found = hub_kernels.report(model), {"norms": {}, "ropes": {}, "MLPs": {}, "routers": {}}
    for layer in filter(kind_of, called):
        own = [row for row in rows if row.layer == layer.__name__]
        if kind_of(layer) == "ropes":  # Attention with sinks has a second row, for its other kernel.
            own = [row for row in own if row.kernel == "rowwise"] or own
        reasons = [row.reason for row in own]
        assert reasons and NO_KERNEL not in reasons, f"report doesn't explain {layer.__name__}"
        if any(reasons) or kind_of(layer) != "ropes" or layer in turned:  # In some configs, no layer has positions.
            found[kind_of(layer)][layer.__name__] = max(reasons)
    return found


def classes(kind):
    found = {name: reason for family in FAMILIES for name, reason in compared(family)[kind].items()}
    stock = {name: reason for name, reason in found.items() if reason}
    print(f"\n{len(found) - len(stock)} of {len(found)} {kind} in {len(FAMILIES)} families are native. Stock:", stock)
    return found, stock


@pytest.mark.parametrize("family", FAMILIES)
def test_family_matches_stock(family):
    compared(family)


@pytest.mark.parametrize(("kind", "least"), [("norms", 100), ("ropes", 100), ("MLPs", 60)])
def test_most_classes_run_natively(kind, least):
    found, stock = classes(kind)
    assert len(found) >= least
    assert len(stock) <= 0.1 * len(found), stock


def test_most_used_routers_run_natively():
    found, stock = classes("routers")
    assert {"DeepseekV3TopkRouter", "GptOssTopKRouter", "MixtralTopKRouter", "Qwen3MoeTopKRouter"} <= found.keys()
    assert all(any(name.startswith(start) for name in found) for start in ("Glm", "Granite"))
    assert not [name for name in stock if re.match(PROMISED_ROUTERS, name)]
