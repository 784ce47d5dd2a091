"""Chooses between our quantizer and transformers' own, and hooks ours into `from_pretrained` and `save_pretrained`."""

import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from transformers import modeling_utils
from transformers.quantizers.base import HfQuantizer

from ... import settings
from ...formats.documents import read_json
from ...formats.lockfile import read_lock
from .. import discovery, switch
from .._hooks import wrap
from .config import PackedConfig
from .quantizer import Keeper, Packer, is_on_disk
from .schemes import UnsupportedError, schemes_of

_MODELOPT_FILE = "hf_quant_config.json"  # Older exports have no quantization_config in config.json.
_FIRST_VERSION = (1, 1, 0)  # of the kernels that read packed weights
_TELLING_ENDS = ("weight_packed", "_proj_packed", "_proj_blocks", ".weight_scale_inv", ".weight_scale_2")
_Stock = Callable[..., Any]


@cache
def install() -> None:
    """The hooks stay, and do nothing unless "moe" is enabled for all models, or a `PackedConfig` is given."""
    discovery.install()
    wrap(modeling_utils, "get_hf_quantizer", _choose)
    wrap(modeling_utils, "convert_and_load_state_dict_in_model", _load)
    wrap(modeling_utils, "revert_weight_conversion", _rename)
    wrap(HfQuantizer, "preprocess_model", _explain)


def _choose(stock: _Stock, config: Any, asked: Any, device_map: Any, *args: Any, **kwargs: Any) -> Any:
    packs = isinstance(asked, PackedConfig)
    if not (packs or switch.is_on_everywhere("moe")) or kwargs.get("gguf_file"):
        return stock(config, asked, device_map, *args, **kwargs)
    entries = _entries_of(config)
    if entries is None and not packs:
        return stock(config, asked, device_map, *args, **kwargs)
    try:
        quantizer = _ours(config, entries, asked, device_map)
    except UnsupportedError as error:
        if packs:
            raise ValueError(f"PackedConfig can't pack this model: {error}. Load it without PackedConfig") from None
        return _stock_because(str(error), stock, config, asked, device_map, *args, **kwargs)
    config.quantization_config = quantizer.quantization_config
    return quantizer, config, device_map


def _entries_of(config: Any) -> dict[str, Any] | None:
    for one in (config, config.get_text_config(decoder=True)):
        if entries := getattr(one, "quantization_config", None):
            return _as_dict(entries)
    if config.name_or_path and (path := Path(config.name_or_path, _MODELOPT_FILE)).is_file():
        return {"quant_method": "modelopt", **read_json(path)}
    return None


def _as_dict(config: Any) -> dict[str, Any]:
    entries = dict(config) if isinstance(config, dict) else config.to_dict()
    if getattr(config, "dequantize", False) or entries.get("run_compressed") is False:
        entries["dequantize"] = True
    if "quant_method" not in entries and "quant_algo" in entries:
        entries["quant_method"] = "modelopt"
    return entries


def _ours(config: Any, entries: dict[str, Any] | None, asked: Any, device_map: Any) -> Keeper | Packer:
    if getattr(config, "distributed_config", None) is not None:
        raise UnsupportedError("packed weights can't be split by a distributed_config, but DDP works with them")
    if is_on_disk(device_map):
        raise UnsupportedError("packed weights can't be offloaded to disk")
    pins = read_lock(lock) if (lock := settings.lock_file()) else {}
    if any(pins[name].version < _FIRST_VERSION for name in ("moe", "gemm") if name in pins):
        raise UnsupportedError("the locked versions of moe and gemm are too old: run `hub-kernels lock` again")
    if entries is None:
        return Packer(asked.skip)
    wishes = {} if asked is None or isinstance(asked, PackedConfig) else _as_dict(asked)
    if entries.get("dequantize") or wishes.get("dequantize"):
        raise UnsupportedError("dequantize=True was asked for")
    schemes = schemes_of(entries)
    if wishes and wishes.get("quant_method") != entries["quant_method"]:
        raise UnsupportedError("another quantization_config was asked for")
    if isinstance(asked, PackedConfig):
        formats = " and ".join(dict.fromkeys(scheme.format for scheme in schemes))
        warnings.warn(f"this checkpoint is already packed, in {formats}, so PackedConfig leaves it so", stacklevel=5)
    return Keeper(entries, schemes)


def _stock_because(reason: str, stock: _Stock, *args: Any, **kwargs: Any) -> Any:
    note = f"hub_kernels leaves this checkpoint to transformers: {reason}."
    try:
        quantizer, *others = stock(*args, **kwargs)
    except Exception as error:
        error.add_note(note)
        raise
    if quantizer is None:
        warnings.warn(note, stacklevel=5)
    else:
        quantizer._why_not_packed = reason
    return quantizer, *others


def _explain(stock: _Stock, quantizer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if reason := getattr(quantizer, "_why_not_packed", ""):
        model._why_not_packed = reason
    return stock(quantizer, model, *args, **kwargs)


def _load(stock: _Stock, model: Any, state_dict: dict[str, Any], load_config: Any, **options: Any) -> Any:
    quantizer = load_config.hf_quantizer
    if isinstance(quantizer, Keeper | Packer) and not hasattr(model, "hf_quantizer"):  # Later come only adapters.
        return quantizer.load(stock, model, state_dict, load_config, **options)
    if quantizer is None and switch.is_on_everywhere("moe") and _has_lost_its_config(model, state_dict):
        raise ValueError(
            "expected a quantization_config for this checkpoint's packed weights, got none, so they would be misread. "
            "If you passed quantization_config=None, leave that out, since it overwrites the checkpoint's own. If the "
            f"checkpoint has only a {_MODELOPT_FILE}, download it into a folder, and give that to an Auto class"
        )
    return stock(model, state_dict, load_config, **options)


def _has_lost_its_config(model: Any, tensors: dict[str, Any]) -> bool:
    if getattr(model.config, "quantization_config", None) or not any(name.endswith(_TELLING_ENDS) for name in tensors):
        return False
    return not any(name.endswith(_TELLING_ENDS) for name in model.state_dict())


def _rename(stock: _Stock, model: Any, state_dict: dict[str, Any]) -> Any:
    """The tensors of packed weights have their names in the checkpoint already."""
    quantizer = getattr(model, "hf_quantizer", None)
    if not isinstance(quantizer, Keeper | Packer):
        return stock(model, state_dict)
    done = {name: one for name, one in state_dict.items() if name in quantizer.written}
    return stock(model, {name: one for name, one in state_dict.items() if name not in done}) | done
