"""A small model has the same loss curve on a native kernel as on its reference.

Mamba-3's test of this is in models/ssm/test_mamba3_training.py.
"""

import copy
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import hub_kernels
from hub_kernels.models import XmcHead
from hub_kernels.ops import _dispatch

from .gemm.conftest import REFERENCES as GEMM_REFERENCES
from .harness import one_thread  # noqa: F401 (a fixture that every test uses)
from .mra.conftest import REFERENCES as MRA_REFERENCES
from .rowwise.conftest import REFERENCES as ROWWISE_REFERENCES

REFERENCES = {
    "moe": ["reference.moe_experts"],
    "mra": MRA_REFERENCES,
    "gemm": GEMM_REFERENCES,
    "rowwise": ROWWISE_REFERENCES,
}
TEXT = torch.tensor(list((Path(__file__).parent / "models/ssm/vectors/gettysburg.txt").read_bytes()))
SIZES = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
STEPS, MASK = 40, 0
# Of the loss at any step. Rounding may send a token to another expert or block, and the two runs then drift a little.
BOUNDS = {torch.float32: 1e-3, torch.bfloat16: 2e-2}


@pytest.fixture(
    params=[
        pytest.param(("cpu", torch.float32), id="cpu-float32"),
        pytest.param(("cpu", torch.bfloat16), id="cpu-bfloat16"),
        pytest.param(("cuda:0", torch.bfloat16), id="cuda-bfloat16", marks=pytest.mark.gpu),
    ]
)
def target(request):
    return torch.device(request.param[0]), request.param[1]


def curve(model, step, length, target):
    """`step(model, ids)` gives a batch's loss, and leaves its gradients."""
    device, dtype = target
    optimizer, losses = torch.optim.AdamW(model.to(device).parameters(), 5e-3), []
    starts = torch.randint(len(TEXT) - length, (STEPS, 4), generator=torch.Generator().manual_seed(0))
    for ids in TEXT.unfold(0, length, 1)[starts].to(device):
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype != torch.float32):
            loss = step(model, ids)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


def assert_same_curve(name, model, step, length, target):
    device, dtype = target
    native = hub_kernels.get_kernel(name, device=device)
    assert device.type == native._runtime.DEVICE_TYPE, hub_kernels.explain(name)
    with pytest.MonkeyPatch.context() as patch:
        for module, function in (path.split(".") for path in REFERENCES[name]):
            patch.setattr(getattr(native, module), function, lambda *_, **__: pytest.fail("the reference ran"))
        losses = curve(copy.deepcopy(model), step, length, target)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setenv("HUB_KERNELS_DISABLE", "1")
        patch.delenv("HUB_KERNELS_STRICT", raising=False)
        patch.setattr(_dispatch, "_kernels", {})
        expected = curve(copy.deepcopy(model), step, length, target)
        assert _dispatch._kernels[name, device]._runtime.DEVICE_TYPE is None

    assert (losses / expected - 1).abs().max() < BOUNDS[dtype]
    assert losses[-5:].mean() < 0.7 * losses[0]


def train_only(model, *words):
    """The other weights could learn the text even if the kernel's gradients were wrong."""
    for name, weight in model.named_parameters():
        weight.requires_grad_(any(word in name for word in words))
    return model


def backward(loss):
    with torch.autocast(loss.device.type, enabled=False):
        loss.backward()
    return loss


def next_byte(model, ids):
    return backward(model(ids, labels=ids, use_cache=False).loss)


def masked_bytes(model, ids):
    hidden = torch.arange(ids.shape[1], device=ids.device) % 5 == 2
    return backward(model(ids.masked_fill(hidden, MASK), labels=ids).loss)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_moe(target):
    config = transformers.GraniteMoeConfig(**SIZES, num_local_experts=6, num_experts_per_tok=2)
    model = train_only(transformers.GraniteMoeForCausalLM(config), "moe", "lm_head")
    hub_kernels.enable(model)
    assert_same_curve("moe", model, next_byte, 48, target)


@pytest.mark.parametrize("mode", ["full", "sparse"])
def test_mra(target, mode, monkeypatch):
    monkeypatch.setattr("transformers.models.mra.modeling_mra.load_cuda_kernels", lambda: None)
    half_of_the_blocks = {"max_position_embeddings": 128, "block_per_row": 2, "initial_prior_diagonal_n_blocks": 1}
    config = transformers.MraConfig(**SIZES, **half_of_the_blocks, approx_mode=mode, initializer_range=0.15)
    model = train_only(transformers.MraForMaskedLM(config), "attention.self", "cls").eval()
    hub_kernels.enable(model)
    assert_same_curve("mra", model, masked_bytes, 120, target)


@pytest.mark.parametrize("fused", [False, True], ids=["optimizer", "train_step"])
def test_label_head(target, fused):
    """A byte's labels are the next two bytes, each in its own range of ids."""

    def step(model, ids):
        encoder, head = model
        hidden = encoder(ids[:, :-2].flatten())
        positives = torch.stack([ids[:, 1:-1], ids[:, 2:] + 173], dim=2).flatten(0, 1)
        return head.train_step(hidden, positives, lr=1e-2) if fused else backward(head(hidden, positives))

    head = XmcHead(32, 301, dtype=target[1] if fused else torch.float32)
    assert_same_curve("gemm", nn.ModuleList([nn.Embedding(128, 32), head]), step, 48, target)


def test_layer_norm(target):
    model = train_only(
        transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0)), "ln_", "wte"
    ).eval()
    hub_kernels.enable(model, kernels=["rowwise"])
    assert_same_curve("rowwise", model, next_byte, 48, target)
