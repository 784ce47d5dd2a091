"""Reads a checkpoint's `quantization_config`: how its weights are packed, or why we can't keep them so."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .layouts import COMPRESSED_TENSORS

ALL = 0  # as a side of a block: all rows, or all columns


class Scheme(NamedTuple):
    format: str
    block: tuple[int, int]


class UnsupportedError(Exception):
    """Its message is the reason that `report` gives."""


MXFP4, NVFP4 = Scheme("mxfp4", (1, 32)), Scheme("nvfp4", (1, 16))
_MODELOPT = {"NVFP4": NVFP4, "W4A16_NVFP4": NVFP4, "FP8": Scheme("fp8", (ALL, ALL))}


def schemes_of(config: dict[str, Any]) -> list[Scheme]:
    """The config says which schemes occur. Which weight has which follows from the tensors."""
    method = config.get("quant_method")
    if not isinstance(method, str) or method not in _READERS:
        raise UnsupportedError(f"there is no kernel for its quant_method, {str(getattr(method, 'value', method))!r}")
    try:
        schemes = list(dict.fromkeys(_READERS[method](config)))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UnsupportedError(f"its quantization_config can't be read ({type(error).__name__}: {error})") from error
    if not schemes:
        raise UnsupportedError("its quantization_config packs no weights")
    return schemes


def _block(rows: Any, columns: Any) -> tuple[int, int]:
    if not all(type(side) is int and side > 0 for side in (rows, columns)):
        raise ValueError(f"expected blocks with positive sides, got {rows!r} by {columns!r}")
    return rows, columns


def _fp8(config: dict[str, Any]) -> Iterator[Scheme]:
    if (block := config.get("weight_block_size", (128, 128))) is None:
        raise UnsupportedError("its FP8 weights have no weight_block_size")
    if config.get("modules_to_convert") or config.get("expert_dtype", "fp8") != "fp8":
        raise UnsupportedError("it has FP8 embeddings, or FP4 experts under FP8's names")
    yield Scheme("fp8", _block(*block))


def _modelopt(config: dict[str, Any]) -> Iterator[Scheme]:
    details = config.get("quantization", config)
    layers = details["quantized_layers"].values() if details["quant_algo"] == "MIXED_PRECISION" else [details]
    for layer in layers:
        if layer["quant_algo"] not in _MODELOPT:
            raise UnsupportedError(f"there is no kernel for its quant_algo, {layer['quant_algo']!r}")
        yield _MODELOPT[layer["quant_algo"]]


def _compressed_tensors(config: dict[str, Any]) -> Iterator[Scheme]:
    if config.get("transform_config"):
        raise UnsupportedError("it rotates its activations, as its transform_config says")
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise UnsupportedError("its weights are stored as sparse ones")
    if config.get("quantization_status") != "compressed":
        raise UnsupportedError("its weights are not stored compressed")
    for group in config["config_groups"].values():
        if (weights := group.get("weights")) is not None:
            yield _group(weights, group.get("format") or config.get("format", ""))


def _group(weights: dict[str, Any], stored_as: str) -> Scheme:
    if not weights.get("symmetric", True):
        raise UnsupportedError("its weights have zero points")
    if weights.get("actorder") in (True, "group", "dynamic"):
        raise UnsupportedError("its groups are not runs of columns (actorder, with g_idx)")
    kind, size = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}", weights.get("group_size")
    strategy = weights.get("strategy") or ("tensor" if size is None else "channel" if size == -1 else "group")
    if strategy in ("tensor", "channel"):
        block = (ALL if strategy == "tensor" else 1), ALL
    else:
        block = _block(*weights["block_structure"]) if strategy == "block" else _block(1, size)
    schemes = {
        ("int4", "pack-quantized"): Scheme("int4", block),
        ("float4", "nvfp4-pack-quantized"): NVFP4,
        ("float4", "mxfp4-pack-quantized"): MXFP4,
        ("float8", "float-quantized"): Scheme("fp8", block),
        ("float8", "naive-quantized"): Scheme("fp8", block),
    }
    if (kind, stored_as) not in schemes:
        raise UnsupportedError(f"there is no kernel for {kind} weights that are stored as {stored_as!r}")
    return schemes[kind, stored_as]


_READERS: dict[str, Callable[[dict[str, Any]], Iterator[Scheme]]] = {
    "mxfp4": lambda config: iter([MXFP4]),
    "fp8": _fp8,
    COMPRESSED_TENSORS: _compressed_tensors,
    "modelopt": _modelopt,
}
