"""Bad arguments get a message that says what was expected and what arrived."""

import math

import pytest
import torch

from hub_kernels import ops
from hub_kernels.ops.moe import ClampedGate

from .layers import random_layer

# An argument, what is done to it, and the error.
BAD_TENSORS = [
    ("hidden", lambda x: x[None], ValueError, r"hidden with the axes \[tokens, hidden\], got shape \[1, 24, 40\]"),
    ("hidden", lambda x: x.tolist(), TypeError, "hidden as a tensor.* got list"),
    ("hidden", lambda x: x.long(), TypeError, "hidden in bfloat16.* got torch.int64"),
    ("hidden", lambda x: x[:, :32], ValueError, r"down_proj of shape \[5, 32, 24\], got \[5, 40, 24\]"),
    ("hidden", lambda x: x[:20], ValueError, r"top_k_index of shape \[20, 2\], got \[24, 2\]"),
    ("up_proj", lambda x: x.mT, ValueError, r"up_proj of shape \[5, 48, 40\], got \[5, 40, 48\].*weight.mT"),
    ("up_proj", lambda x: x[:4], ValueError, r"up_proj of shape \[5, 48, 40\], got \[4, 48, 40\]"),
    ("up_proj", lambda x: x[:, :24], ValueError, "gated=False"),
    ("up_proj", lambda x: x.float(), TypeError, "up_proj in torch.bfloat16 like hidden, got torch.float32"),
    ("down_proj", lambda x: x.to("meta"), ValueError, "down_proj on .* like hidden, got meta"),
    ("down_proj", lambda x: None, TypeError, "down_proj as a tensor.* got NoneType"),
    ("top_k_index", lambda x: x.float(), TypeError, "integer expert ids in top_k_index, got torch.float32"),
    ("top_k_index", lambda x: x.flatten(), ValueError, r"top_k_index with the axes \[tokens, top_k\]"),
    ("top_k_weights", lambda x: x[:, :1], ValueError, r"top_k_weights of shape \[24, 2\], got \[24, 1\]"),
    ("top_k_weights", lambda x: x.long(), TypeError, "floating-point top_k_weights"),
    ("up_bias", lambda x: x[:, :24], ValueError, r"up_bias of shape \[5, 48\], got \[5, 24\]"),
    ("down_bias", lambda x: x[0], ValueError, r"down_bias with the axes \[experts, hidden\]"),
]

BAD_OPTIONS = [
    ({"activation": "swiglu"}, ValueError, "one of the activations .*silu.* got 'swiglu'"),
    ({"activation": None}, TypeError, "a name, a ClampedGate or a function, got NoneType"),
    ({"activation": ClampedGate(0.0)}, ValueError, "positive limit"),
    ({"activation": ClampedGate(math.nan)}, ValueError, "positive limit"),
    ({"activation": ClampedGate(7.0, math.inf)}, ValueError, "finite alpha"),
    ({"activation": ClampedGate(7.0), "gated": False}, ValueError, "needs gate and up columns"),
    ({"activation": (7.0, 1.0)}, TypeError, "a name, a ClampedGate or a function, got tuple"),
    ({"activation": torch.tanh}, ValueError, "combines gate and up itself"),
    ({"interleaved": True, "gated": False}, ValueError, "drop one of the two"),
]


@pytest.mark.parametrize(("name", "spoil", "error", "message"), BAD_TENSORS)
def test_bad_tensor(device, name, spoil, error, message):
    layer = random_layer(device, torch.bfloat16, bias=True)
    arguments = layer.tensors | {"top_k_index": layer.ids}
    with pytest.raises(error, match=message):
        ops.moe_experts(**arguments | {name: spoil(arguments[name])})


@pytest.mark.parametrize(("options", "error", "message"), BAD_OPTIONS)
def test_bad_option(device, options, error, message):
    with pytest.raises(error, match=message):
        random_layer(device, torch.bfloat16)(**options)


def test_no_experts(device):
    with pytest.raises(ValueError, match="at least one expert"):
        random_layer(device, torch.bfloat16, experts=0, ids=torch.zeros(3, 1, dtype=torch.int64))()


def test_too_many_slots_are_refused_at_once(device):
    layer = random_layer(device, torch.bfloat16, tokens=1)
    many = 2**28 + 1
    layer.ids = layer.ids.expand(many, -1)
    with pytest.raises(ValueError, match="split the batch"):
        layer(**{name: layer.tensors[name].expand(many, -1) for name in ("hidden", "top_k_weights")})


def test_transpose_needs_three_axes(device):
    with pytest.raises(ValueError, match=r"\[experts, in, out\], got shape \[2, 3\]"):
        ops.transpose_experts(torch.ones(2, 3, device=device))


def test_native_ops_check_their_operands(device, kernel):
    native, gate = kernel._ops.ops, kernel.gates.NO_GATE
    layer = random_layer(device, torch.bfloat16)
    hidden, up_proj = layer.tensors["hidden"], layer.tensors["up_proj"]
    routing = native.route(layer.ids, 5)
    with pytest.raises(RuntimeError, match=r"hidden of shape \[24, any\], got \[20, 40\]"):
        native.up(hidden[:20], up_proj, None, *routing, *gate, False)
    with pytest.raises(RuntimeError, match=r"weight of shape \[5, any, 40\], got \[4, 48, 40\]"):
        native.up(hidden, up_proj[:4], None, *routing, *gate, False)
    with pytest.raises(RuntimeError, match="unknown activation 99"):
        native.up(hidden, up_proj, None, *routing, 99, *gate[1:], False)
    foreign = torch.float16 if device == "cpu" else torch.float32
    with pytest.raises(RuntimeError, match=r"expected .*float16"):
        native.up(hidden.to(foreign), up_proj.to(foreign), None, *routing, *gate, False)
