"""Projections with a low-rank term, against the oracle on the merged weights."""

import pytest
import torch

from hub_kernels import ops

from ..harness import assert_same_bits
from .layers import Layer, assert_all_close, check, clamped_gate, oracle, random_layer
from .test_training import Recorder

SIDES, SCALE = ("up", "down"), 0.75
LAYOUTS = {
    "dense": lambda b: b,
    "experts_last": lambda b: b.permute(1, 2, 0).contiguous().permute(2, 0, 1),
    "transposed": lambda b: b.mT.contiguous().mT,
    "sliced": lambda b: b.repeat_interleave(2, 1).repeat_interleave(3, 2)[:, 1::2, 1::3],
}


class Adapted(Layer):
    def __call__(self, function=ops.moe_experts, **replacements):
        arguments = self.tensors | self.options | replacements
        for side in SIDES:
            if f"{side}_a" in arguments:
                data, a, b = (arguments.pop(f"{side}_{name}") for name in ("proj", "a", "b"))
                arguments[f"{side}_proj"] = (
                    data + SCALE * b @ a if function is oracle else ops.Weight(data, a, b, SCALE)
                )
        return function(top_k_index=self.ids, **arguments)


def adapted_layer(device, dtype, ranks=(16, 16), *, factor_dtype=None, layouts=("dense", "experts_last"), **options):
    """The term is half as large as the weight, so a wrong one shows. The factors' values fit the weights' dtype."""
    layer, generator = random_layer(device, dtype, **options), torch.Generator().manual_seed(1)
    for side, rank in zip(SIDES, ranks, strict=True):
        experts, outputs, inputs = layer.tensors[f"{side}_proj"].shape
        shapes = {"a": (experts, rank, inputs), "b": (experts, outputs, rank)} if rank else {}
        for (name, shape), layout in zip(shapes.items(), layouts, strict=False):
            values = (0.8 * torch.randn(shape, generator=generator) / shape[2] ** 0.5).to(device, dtype)
            layer.tensors[f"{side}_{name}"] = LAYOUTS[layout](values.to(factor_dtype or dtype))
    return Adapted(**vars(layer))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("ranks", [(8, 7), (16, 0), (0, 16), (17, 64), (65, 130), (256, 24)], ids=str)
def test_ranks(device, dtype, ranks, transposed):
    check(adapted_layer(device, dtype, ranks, tokens=150, hidden=264, inner=136, transposed=transposed))


def test_rank_one(device, dtype):
    """A row of b's gradient is then one sum, which may cancel. So the factors' gradients count by the expert."""
    layer = adapted_layer(device, dtype, (1, 1), tokens=150, hidden=72, inner=136)
    got, expected = (
        {name: one.flatten(1) if name[-2:] in ("_a", "_b") else one for name, one in side.items()}
        for side in (layer.results(), layer.expected())
    )
    assert_all_close(got, expected, dtype)


@pytest.mark.parametrize("factor_dtype", [None, torch.float32], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tokens", [1, 3, 40])
def test_layouts_and_decoding(device, dtype, factor_dtype, layout, tokens):
    options = {"factor_dtype": factor_dtype, "layouts": (layout, layout), "tokens": tokens, "experts": 37}
    layer = adapted_layer(device, dtype, (40, 12), hidden=328, inner=72, **options)
    if tokens < 40:  # a gradient's row is then a single product, with no sum to average its rounding
        assert_all_close({"out": layer()}, layer.expected(), dtype)
    else:
        assert check(layer)["up_b"].dtype == (factor_dtype or dtype)


@pytest.mark.parametrize("counts", [[0, 1, 15, 16, 17, 0, 63, 64, 65], [700, 0, 145, 3], [129, 257]], ids=str)
def test_uneven_experts_and_skipped_slots(device, dtype, counts):
    check(adapted_layer(device, dtype, counts=counts, top_k=3, hidden=136, inner=72))


@pytest.mark.parametrize("gate", ["clamped", "ungated", "function"])
@pytest.mark.parametrize("tokens", [2, 90])
def test_gates_and_biases(device, dtype, gate, tokens):
    options = {
        "clamped": {"activation": clamped_gate(dtype, 2.0, alpha=1.7, up_offset=1.0), "interleaved": True},
        "ungated": {"activation": "gelu", "gated": False},
        "function": {"activation": lambda pre: pre[:, :72].tanh() * pre[:, 72:]},
    }[gate]
    layer = adapted_layer(device, dtype, tokens=tokens, experts=8, hidden=136, inner=72, bias=True, **options)
    if tokens == 2 or gate == "clamped":  # the low rows' rounding moves some values across a clamp's kink
        assert_all_close({"out": layer()}, layer.expected(), dtype)
    else:
        check(layer)


def test_odd_widths(device, dtype):
    check(adapted_layer(device, dtype, tokens=90, hidden=67, inner=45))


@pytest.mark.parametrize("name", ["hidden", "top_k_weights", "up_a", "up_b", "down_a", "down_b"])
def test_one_trainable_input(device, dtype, name):
    layer = adapted_layer(device, dtype, tokens=90)
    assert_all_close(layer.results(trainable=[name]), layer.expected(), dtype)


def test_frozen_experts_cost_no_weight_gradient_and_factors_get_theirs_in_place(device):
    layer = adapted_layer(device, torch.bfloat16, factor_dtype=torch.float32)
    names = ["up_a", "up_b", "down_a", "down_b"]
    with Recorder() as recorder:
        grads = layer.results(trainable=["hidden", *names])
    assert recorder.names.count("factor_grad") == 4
    assert not {"weight_grad", "bmm", "baddbmm", "_to_copy", "clone"} & set(recorder.names)
    assert all(grads[name].stride() == layer.tensors[name].stride() for name in names)


def test_a_nan_stays_with_its_token_and_its_experts(device):
    layer = adapted_layer(device, torch.bfloat16, tokens=40, experts=8)
    clean = layer.results()
    layer.tensors["hidden"][0, 3] = layer.grad_out[0, 5] = torch.nan
    others = [expert for expert in range(8) if expert not in layer.ids[0].tolist()]

    def unaffected(results):
        return {name: one[1:] if len(one) == 40 else one[others] for name, one in results.items()}

    assert_same_bits(unaffected(layer.results()), unaffected(clean))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda w: w._replace(lora_b=None), TypeError, "up_proj.lora_b as a tensor"),
        (lambda w: w._replace(lora_a=w.lora_a.mT), ValueError, r"up_proj.lora_a of shape \[5, rank, 40\]"),
        (lambda w: w._replace(lora_b=w.lora_b[..., :3]), ValueError, r"up_proj.lora_b of shape \[5, 48, 16\]"),
        (lambda w: w._replace(lora_a=w.lora_a[:, :0], lora_b=w.lora_b[..., :0]), ValueError, "rank from 1 to 4096"),
        (lambda w: w._replace(lora_scale=torch.ones(())), TypeError, "lora_scale as a number"),
    ],
)
def test_bad_factors_are_refused(device, change, error, words):
    layer = adapted_layer(device, torch.bfloat16)
    hidden, up, down, scores, a, b, *_ = layer.tensors.values()
    with pytest.raises(error, match=words):
        ops.moe_experts(hidden, change(ops.Weight(up, a, b)), down, layer.ids, scores)
