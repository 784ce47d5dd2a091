"""Every family that uses the experts interface in the installed transformers, against its own eager code."""

import pytest
import torch

import hub_kernels
from hub_kernels.ops.moe import ClampedGate

from .compare import assert_layer_matches_eager, eager_copy, error, results
from .families import cast, discover, experts_of, tiny_model, tokens

FAMILIES = discover()
UNFUSED = {"inkling2", "inkling2_loop"}
CLAMPED = {"bailing_hybrid", "deepseek_v4", "glm5_next", "gpt_oss", "hy_v4", "hy_v4_vl", "minimax_m3_vl"}
CLAMPED |= {"openai_privacy_filter", "step3p7"}


def run(model, ids):
    return results(model, model(input_ids=ids, use_cache=False)[0])


def test_families_are_found():
    assert len(FAMILIES) >= 54
    assert {"gpt_oss", "granitemoe", "mixtral", "nemotron_h", "qwen3_moe"} <= set(FAMILIES)


@pytest.mark.parametrize("family", FAMILIES)
def test_family_matches_eager(family, target, calls):
    device, dtype = target
    model = cast(tiny_model(family), device, dtype).eval()
    ids = tokens(2, 48, device)
    hub_kernels.enable(model)
    layers = []
    hooks = [experts.register_forward_pre_hook(lambda *call: layers.append(call)) for experts in experts_of(model)]
    got = run(model, ids)
    for hook in hooks:
        hook.remove()

    assert len(calls) == len(layers) > 0
    assert all(tensor.isfinite().all() for tensor in got.values())
    activation = calls[0]["activation"]
    assert callable(activation) == (family in UNFUSED)
    assert isinstance(activation, ClampedGate) == (family in CLAMPED)
    if family in CLAMPED:
        assert share_past_limit(*layers[0], activation.limit) > 0.05

    # In 16 bits, rounding sends tokens to other experts in later layers, so only single layers can be compared.
    if dtype == torch.float32:
        expected = run(eager_copy(model), ids)
        assert len(calls) == len(layers)
        assert got.keys() == expected.keys()
        # Some gradients, such as a key bias's, are zero but for rounding.
        noise = 1e-6 * max(tensor.norm() for tensor in expected.values())
        for name, tensor in expected.items():
            assert error(got[name], tensor) < 1e-4 or (got[name] - tensor).norm() < noise, name
    for experts, arguments in layers[:2]:
        assert_layer_matches_eager(experts, *arguments)


def share_past_limit(experts, arguments, limit):
    weight = experts.gate_up_proj[0]
    return ((arguments[0] @ (weight if experts.is_transposed else weight.T)) > limit).float().mean()
