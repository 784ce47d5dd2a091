"""Which weights of a model the kernels can read packed, and which of them `PackedConfig` packs."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from ..experts_name import is_experts
from ..moe import scaled
from .rounding import GROUP
from .tensor import PackedTensor

_PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")
_FEWEST_ROWS = 32  # Smaller layers give gates and step sizes, which are sensitive, and take no room.


def flip_of(module: nn.Module, name: str) -> bool | None:
    """Whether this parameter is the transpose of [..., out, in]. None if no kernel would read it packed."""
    if isinstance(module, nn.Linear):
        return False if name == "weight" and type(module).forward is nn.Linear.forward else None
    if name not in _PROJECTIONS:
        return None
    return bool(module.is_transposed) if is_experts(module) else True if scaled.is_experts(module) else None


def weights_of(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Any]]:
    """Each parameter, after its full name, its module, and its name in that."""
    for prefix, module in model.named_modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            yield f"{prefix}.{name}".lstrip("."), module, name, weight


def packed_weights(model: nn.Module) -> list[tuple[str, nn.Module, str, PackedTensor]]:
    return [one for one in weights_of(model) if isinstance(one[-1], PackedTensor)]


def worth_packing(model: Any, skipped: Iterable[str]) -> dict[str, bool]:
    """The `flip_of` each, by its full name."""
    tied = model.all_tied_weights_keys
    kept = {model.get_output_embeddings(), *_routers(model), *_heads(model)}
    parts = [f".{name}." for name in (*skipped, *model._keep_in_fp32_modules, *model._keep_in_fp32_modules_strict)]
    chosen = {}
    for full_name, module, name, weight in weights_of(model):
        if (is_flipped := flip_of(module, name)) is None or module in kept or full_name in (*tied, *tied.values()):
            continue
        height, width = (weight.mT if is_flipped else weight).shape[-2:]
        if height >= _FEWEST_ROWS and width % GROUP == 0 and not any(part in f".{full_name}." for part in parts):
            chosen[full_name] = is_flipped
    return chosen


def _routers(model: nn.Module) -> Iterator[nn.Module]:
    for block in model.modules():
        if "experts" in block._modules:
            for name, child in block.named_children():
                if name in ("gate", "router"):
                    yield from child.modules()


def _heads(model: Any) -> Iterator[nn.Module]:
    """A classifier's head is trained whole, even beside LoRA."""
    return (child for child in model.children() if model.base_model is not model and isinstance(child, nn.Linear))
