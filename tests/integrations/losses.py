"""Tiny language models with their stock twins, and a record of what their heads and losses run."""

import contextlib
import copy
from collections import Counter
from unittest import mock

import torch
import transformers

import hub_kernels
from hub_kernels.integrations.loss.product import Product

from .families import tiny_config, tokens

CLASSES = 203
HEADS = {
    "plain": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "divided": ("granite", {"logits_scaling": 3.0}),
    "multiplied": ("cohere", {"logit_scale": 0.4}),
    "capped": ("gemma2", {"final_logit_softcapping": 2.0}),
    "biased": ("phi", {}),
    "routed": ("qwen3_moe", {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_experts_per_tok": 6}),
}


def stock_lm(head="plain", *, frozen=False):
    family, changes = HEADS[head]
    torch.manual_seed(0)
    config = tiny_config(transformers.CONFIG_MAPPING[family], vocab_size=CLASSES, num_hidden_layers=1, **changes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.lm_head.requires_grad_(not frozen)
    hub_kernels.disable(model)
    return model


def switched(stock, kernels=("gemm",)):
    """By default only the head is switched, so that the logits have stock's bits."""
    model = copy.deepcopy(stock)
    hub_kernels.enable(model, kernels=kernels)
    return model


def batch(device="cpu", rows=4):
    """It has more tokens than the model is wide, so a copy of the head is smaller than the logits."""
    ids = tokens(rows, 24, device)
    return {"input_ids": ids, "labels": ids.where(ids % 5 != 0, -100), "use_cache": False}


def gradients(model):
    """A key's bias can't change a softmax, so its gradient is mostly noise."""
    return {name: one.grad for name, one in model.named_parameters() if one.requires_grad and "k_proj.b" not in name}


@contextlib.contextmanager
def counted(device="cpu"):
    """Counts the native calls of the two ops, as "fused" and "rows", and the lazy logits that were "computed"."""
    counts = Counter()

    def count(owner, name, key):
        def spy(*args, **kwargs):
            counts[key] += 1
            return function(*args, **kwargs)

        function = getattr(owner, name)
        return mock.patch.object(owner, name, spy)

    gemm, rowwise = (hub_kernels.get_kernel(name, device=device) for name in ("gemm", "rowwise"))
    with (
        count(gemm.native, "head_loss", "fused"),
        count(rowwise.losses, "_cross_entropy", "rows"),
        count(Product, "compute", "computed"),
    ):
        yield counts
