"""Tiny MRA models, their inputs, and what to compare them with."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.models.mra import modeling_mra

import hub_kernels

from .compare import error, results

VOCABULARY = 50
# 8 of 16 blocks at full length. The weights are large enough for attention to be far from a mean.
TINY = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 32}
TINY |= {"num_hidden_layers": 2, "max_position_embeddings": 128, "block_per_row": 2, "initializer_range": 0.15}
TINY |= {"hidden_dropout_prob": 0.0}
ALL_BLOCKS = {"block_per_row": 4}


@pytest.fixture(autouse=True)
def no_stock_kernel(monkeypatch):
    """On a GPU, transformers would fetch its kernel when a model is built."""
    monkeypatch.setattr(modeling_mra, "is_torch_cuda_available", lambda: False)
    monkeypatch.setattr(modeling_mra, "mra_cuda_kernel", None)


def tiny_mra(head="MraForMaskedLM", **changes):
    torch.manual_seed(0)
    return getattr(transformers, head)(transformers.MraConfig(**TINY | changes)).eval()


def fused(model):
    twin = copy.deepcopy(model)
    hub_kernels.enable(twin)
    return twin


def batch(lengths, device="cpu", width=None):
    """Samples of these lengths, padded on the right."""
    width = width or max(lengths)
    ids = torch.randint(2, VOCABULARY, (len(lengths), width), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    return {"input_ids": ids.where(mask, 1).to(device), "attention_mask": mask.long().to(device)}


def run(model, inputs, call=None):
    """The first output and the gradients. A key's bias can't change a softmax, so its gradient is only noise."""
    found = copy.deepcopy(results(model, (model if call is None else call)(**inputs)[0]))
    return {name: value for name, value in found.items() if not name.endswith("key.bias")}


def assert_close(got, expected, tolerance=1e-4):
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        assert value.any(), name
        assert error(got[name], value) < tolerance, name


def on_five_ops(device):
    """While it lasts, transformers' own attention code runs on our kernel."""
    return mock.patch.object(modeling_mra, "mra_cuda_kernel", hub_kernels.get_kernel("mra", device=device))


@contextlib.contextmanager
def exact(model, mask):
    """A float64 copy of a model with softmax attention over the tokens of `mask`, sharing no code with the adapter."""

    def attend(layer, hidden, _):
        shape = (*hidden.shape[:2], layer.num_attention_heads, -1)
        q, k, v = (linear(hidden).view(shape).transpose(1, 2) for linear in (layer.query, layer.key, layer.value))
        out = F.scaled_dot_product_attention(q, k, v, mask.bool()[:, None, None])
        return (out.transpose(1, 2).reshape(hidden.shape) * mask[..., None],)

    twin = copy.deepcopy(model).double()
    with mock.patch.object(modeling_mra.MraSelfAttention, "forward", attend):
        yield twin


def run_exact(model, inputs):
    with exact(model, inputs["attention_mask"].flatten(0, -2)) as twin:
        return run(twin, inputs)
