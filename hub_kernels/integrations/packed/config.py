"""The configs of packed models."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from .layouts import COMPRESSED_TENSORS
from .rounding import GROUP


class PackedConfig(QuantizationConfigMixin):
    """As the `quantization_config` of `from_pretrained`, it packs a 16-bit checkpoint while that loads.

    Args:
        format: "int4", which has a scale for every 32 weights.
        skip: the names of modules that keep their 16 bits, with all inside them, such as "self_attn" or "layers.0".
            Embeddings, the output layer and routers always do.
    """

    def __init__(self, format: str = "int4", *, skip: str | Iterable[str] = ()) -> None:
        if format != "int4":
            raise ValueError(f"expected the format 'int4', got {format!r}; other formats load from packed checkpoints")
        self.format, self.skip = format, [skip] if isinstance(skip, str) else list(skip)
        self.quant_method = "hub_kernels"  # type: ignore[assignment]
        from .loading import install

        install()

    __eq__, __hash__ = object.__eq__, object.__hash__  # The base is a dataclass, for which all would be equal.


class StoredConfig(QuantizationConfigMixin):
    """A checkpoint's `quantization_config`, which is saved as it was read."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self.quant_method, self.entries = entries["quant_method"], copy.deepcopy(entries)

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.entries)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())


def int4_entries(ignored: list[str]) -> dict[str, Any]:
    """What compressed-tensors would write for a model that `PackedConfig` has packed."""
    weights = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": GROUP}
    return {
        "quant_method": COMPRESSED_TENSORS,
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "format": "pack-quantized", "weights": weights}},
        "ignore": ignored,
    }
