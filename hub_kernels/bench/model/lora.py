"""Gives a model PEFT's adapters and checkpointing for the length of a job."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ...errors import KernelError
from ...integrations.compat import set_checkpointing

RANK = 16
_DEVIATION = 0.02


@contextmanager
def with_lora(model: Any, *, experts: bool) -> Iterator[Any]:
    """Adapters in the model's dtype: on the projections of attention, and of any routed experts if asked for."""
    try:
        from peft import LoraConfig, get_peft_model
    except ImportError as error:
        raise KernelError(f"a LoRA job needs peft ({error}); run `pip install peft`") from None

    trained = [weight for weight in model.parameters() if weight.requires_grad]
    stacks = _expert_stacks(model) if experts else []
    config = LoraConfig(r=RANK, target_modules=_attention_projections(model), target_parameters=stacks or None)
    torch.manual_seed(0)
    with model.device:
        adapted = get_peft_model(model, config, autocast_adapter_dtype=False)
    try:
        for name, weight in adapted.named_parameters():
            if ".lora_B." in name:  # It starts as zeros, which would hide the adapter and its other factor's gradient.
                nn.init.normal_(weight, std=_DEVIATION)
        yield adapted
    finally:
        adapted.unload()
        for weight in trained:
            weight.requires_grad_()


@contextmanager
def checkpointed(model: Any) -> Iterator[None]:
    set_checkpointing(model, on=True)
    try:
        yield
    finally:
        set_checkpointing(model, on=False)
        model.disable_input_require_grads()  # a hook that would stay on the embeddings


def _attention_projections(model: nn.Module) -> list[str]:
    """Mamba has no attention, and gets adapters on its mixers' input."""
    names = {
        f"{path.rpartition('.')[2]}.{name}"
        for path, module in model.named_modules()
        if type(module).__name__.endswith("Attention")
        for name, child in module.named_children()
        if isinstance(child, nn.Linear | Conv1D)
    }
    return sorted(names) or ["in_proj"]


def _expert_stacks(model: nn.Module) -> list[str]:
    stacks = (name.split(".")[-2:] for name, weight in model.named_parameters() if weight.ndim == 3)
    return sorted({f"{owner}.{name}" for owner, name in stacks if owner == "experts"})
