"""Makes the model that is measured: from a checkpoint, or from a bare config with random weights."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from ...formats.documents import Document, read_json
from ...integrations import disable, enable
from ..pretrained import check_generates, find, load_causal_model
from .jobs import Source
from .random_packed import random_packed_model


def load(source: Source, device: torch.device, dtype: torch.dtype) -> Any:
    """It runs stock code. A packed checkpoint stays packed."""
    transformers.logging.set_verbosity_error()
    enable(kernels="moe")
    try:
        return _loaded(source, device, dtype)
    finally:
        disable()


def _loaded(source: Source, device: torch.device, dtype: torch.dtype) -> Any:
    if (document := bare_config(source)) is not None:
        return _random_model(source.name, document, device, dtype)
    model = find(source.name, lambda place, **options: load_causal_model(place, dtype, **options)).to(device)
    if device.type == "cpu":
        with torch.no_grad():
            for weight in model.parameters():
                weight.max()  # A mapped file's pages would otherwise count for whichever side reads them first.
    return model


def bare_config(source: Source) -> Document | None:
    """The config, if the source is one, or is a folder with one and no weights."""
    path = Path(source.name).expanduser()
    if source.config is not None:
        return source.config
    if path.is_file():
        return read_json(path)
    weights = (file for pattern in ("*.safetensors*", "*model*.bin*") for file in path.glob(pattern))
    return read_json(path / "config.json") if (path / "config.json").is_file() and not any(weights) else None


def _random_model(name: str, document: Document, device: torch.device, dtype: torch.dtype) -> Any:
    if "model_type" not in document:
        raise ValueError(f"expected a model's config.json, but {name} has no model_type")
    with TemporaryDirectory() as folder:  # transformers undoes its own encodings only when it reads a file
        Path(folder, "config.json").write_text(json.dumps(document))
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    check_generates(name, config)
    torch.manual_seed(0)
    if getattr(config, "quantization_config", None):
        model = random_packed_model(config, device, dtype)
    else:
        with device:
            model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
    for weight in model.parameters():
        if weight.ndim == 1:  # Ones would hide a norm that ignored its weight.
            weight.data = torch.where(weight == 1, torch.empty_like(weight).uniform_(0.9, 1.1), weight.data)
    return model.eval()
