"""The keywords of `DataCollatorWithFlattening`, for stock layers that read no other mark."""

from typing import Any

from torch import Tensor
from transformers.utils import import_utils

from ...packing import Packing, is_readable, require

FLASH = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
# The stock functions that a package replaces with one that takes bounds, and whether it is installed.
SCANS = {
    "mamba2_chunk_scan": import_utils.is_mamba_2_ssm_available,
    "torch_chunk_gated_delta_rule": import_utils.is_flash_linear_attention_available,
}


def suit_flash(given: dict[str, Any]) -> bool:
    return given.get("attention_mask") is None and all(given.get(name) is not None for name in FLASH)


def for_flash(packing: Packing, cache: Any) -> dict[str, Any]:
    """Flash attention takes a mask or bounds, not both."""
    _check_no_past(cache, "flash attention")
    bounds, longest = packing.flattened()
    return dict(zip(FLASH, (bounds, bounds, longest, longest), strict=True)) | {"attention_mask": None}


def for_indexed_attention(packing: Packing, cache: Any, given: dict[str, Any]) -> dict[str, Any]:
    """As in DeepSeek-V3.2, for a batch of one row. It needs the number of sequences, which a graph can't find."""
    if is_readable(packing.starts):
        _check_no_past(cache, "indexed attention")
        return {"cu_seq_lens_q": packing.flattened()[0]}
    if given.get("cu_seq_lens_q") is None:
        require(
            ~packing.starts,
            "expected cu_seq_lens_q with packed sequences in a graph, got none; "
            "give DataCollatorWithFlattening return_flash_attn_kwargs=True",
        )
    return {}


def suit_packages(scans: tuple[str, ...], given: dict[str, Any], inputs: Tensor) -> bool:
    """Whether stock layers with these `SCANS` run on packages that get all their keywords from the caller."""
    if not (scans and inputs.is_cuda and len(inputs) == 1 and given.get("seq_idx") is not None and suit_flash(given)):
        return False
    return all(SCANS[name]() for name in scans) and import_utils.is_causal_conv1d_available()


def _check_no_past(cache: Any, layers: str) -> None:
    if cache is not None and (cache.is_compileable or cache.get_seq_length() > 0):
        raise ValueError(
            f"expected no cache or an empty dynamic one with packed sequences for {layers}, got a static or used one; "
            "pass one sequence a row"
        )
