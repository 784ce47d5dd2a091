"""All that differs between the versions of transformers that we support. Importing this doesn't import transformers."""

from functools import cache
from types import CellType
from typing import Any

from packaging.version import Version

OLDEST_TRANSFORMERS = "5.17"
CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")  # the first, and its names in older releases


def transformers_error() -> ImportError | None:
    """Why the adapters for transformers' models can't be used, if they can't."""
    expected = f"expected transformers {OLDEST_TRANSFORMERS} or later"
    try:
        import transformers
    except ModuleNotFoundError as error:
        if error.name != "transformers":
            raise
        return ModuleNotFoundError(f"{expected}, got none; run `pip install transformers`", name=error.name)
    if _is_before(OLDEST_TRANSFORMERS):
        return ImportError(f"{expected}, got {transformers.__version__}; run `pip install --upgrade transformers`")
    return None


def _is_before(version: str) -> bool:
    import transformers

    return Version(transformers.__version__).release < Version(version).release


@cache
def default_experts() -> str:
    """The experts implementation of a model that asks for none."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    return "auto" if "auto" in ALL_EXPERTS_FUNCTIONS else "grouped_mm"


def cell_under_checkpointing(forward: Any) -> CellType | None:
    """Where a decoder layer's `forward` keeps the function that it checkpoints. Older releases do that in `__call__`.

    That `forward` checkpoints only while it is the class's own, so a wrapper has to go inside it.
    """
    code = getattr(forward, "__code__", None)
    if code is None or code.co_name != "forward_with_checkpointing":
        return None
    cell: CellType = forward.__closure__[code.co_freevars.index("forward")]
    return cell


def set_checkpointing(model: Any, *, on: bool) -> None:
    name = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
    if on:
        getattr(model, f"{name}_checkpointing_enable")({"use_reentrant": False})
    else:
        getattr(model, f"{name}_checkpointing_disable")()


def types_whose_head_drops_keywords() -> tuple[str, ...]:
    """The model types whose `*ForCausalLM` keeps the marks of packing from its decoder."""
    return ("mamba", "falcon_mamba", "rwkv", *(("mamba2",) if _is_before("5.25.1") else ()))
