"""Loads a language model as the class that saved it, and puts LoRA on its attention and experts."""

import hashlib
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file

_WEIGHTS = "adapter_model.safetensors"
_PEFT_PREFIX = "base_model.model."
_EXPERTS = ("experts.gate_up_proj", "experts.up_proj", "experts.down_proj")  # a model has one of the first two


def saved_config(folder: str | None) -> Any:
    """The config of the adapters in a folder, if it holds any."""
    return LoraConfig.from_pretrained(folder) if folder and Path(folder, "adapter_config.json").is_file() else None


def load_model(source: str, dtype: Any, adapters: str | None = None, **options: Any) -> Any:
    """A multimodal checkpoint is loaded whole, unless `adapters` were made for its text model alone."""
    config = AutoConfig.from_pretrained(source)
    own = getattr(transformers, config.architectures[0], None) if config.architectures else None
    if own and own.can_generate() and config.get_text_config() is not config:
        with torch.device("meta"):
            prefix = _PEFT_PREFIX + decoder_name(own(config))
        if adapters is None or any(name.startswith(prefix) for name in load_file(Path(adapters, _WEIGHTS))):
            return own.from_pretrained(source, dtype=dtype, **options)
    return AutoModelForCausalLM.from_pretrained(source, dtype=dtype, **options)


def expanded(model: Any) -> Any:
    """With plain weights in place of any that hub-kernels has kept packed."""
    return model.dequantize() if any(hasattr(weight, "codes") for weight in model.parameters()) else model


def decoder_name(model: Any) -> str:
    """The prefix of the names of the text decoder's parts, such as "model.language_model."."""
    embeddings = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embeddings)
    return name[: name.rfind(".") + 1]


def freeze_other_towers(model: Any) -> None:
    """Text gives the vision or audio parts no gradient, for which the ranks would wait."""
    if model.config.get_text_config() is not model.config:
        decoder, head = decoder_name(model), {*model.get_output_embeddings().parameters()}
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name.startswith(decoder) or parameter in head)


def new_config(model: Any, rank: int) -> LoraConfig:
    """For the decoder's attention and experts. A model without experts gets adapters on its MLPs in their place."""
    decoder, parameters = decoder_name(model), [name for name, _ in model.named_parameters()]
    experts = [ending for ending in _EXPERTS if any(name.endswith(ending) for name in parameters)]
    parts = "attn|attention" if experts else "attn|attention|mlp|feed_forward|ffn"
    linear = {name: layer for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear | Conv1D)}
    matches = (re.search(rf"\.[0-9]+\.(\w*({parts})\w*\.\D+)$", name) for name in linear if name.startswith(decoder))
    targets = sorted({match[1] for match in matches if match and "router" not in match[1]})
    if not targets and not experts:
        sys.exit(f"expected attention, experts or MLPs in {type(model).__name__}, got none; pass --full")
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        target_modules=targets,
        target_parameters=experts or None,
        exclude_modules=[name for name in linear if name.endswith((*targets,)) and not name.startswith(decoder)]
        or None,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in linear.values()),
    )


def fingerprint(model: Any) -> str:
    """Tells the frozen model from others, wherever its folder is and whichever dtype it is loaded in."""
    starts = [parameter.detach().flatten()[:64].bfloat16().float().cpu() for parameter in model.parameters()]
    return hashlib.sha256(torch.cat(starts).numpy().tobytes()).hexdigest()


def also_fit_the_text_class(model: Any, folder: Path) -> None:
    """Saves the adapters under a second set of names, if `AutoModelForCausalLM` loads another class than `model`.

    The two classes name their layers differently, and PEFT only warns of adapters that it can't place.
    """
    if transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), type(model)) is type(model):
        return
    with torch.device("meta"):
        text_model = AutoModelForCausalLM.from_config(model.config)
    own, other = (_PEFT_PREFIX + decoder_name(one) for one in (model, text_model))
    weights = load_file(folder / _WEIGHTS)
    weights |= {other + name.removeprefix(own): weight.clone() for name, weight in weights.items()}
    save_file(weights, folder / f".{_WEIGHTS}.partial", {"format": "pt"})
    (folder / f".{_WEIGHTS}.partial").replace(folder / _WEIGHTS)


def copy_processor(model: Any, source: str, folder: Path) -> None:
    """A multimodal model can't read images or sound without these files, which training leaves as they are."""
    if model.config.get_text_config() is not model.config:
        for name in ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"):
            with suppress(OSError):  # A model has only some of them.
                shutil.copyfile(str(cached_file(source, name)), folder / name)
