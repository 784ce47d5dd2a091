"""All that differs between the versions of transformers that we support. Importing this doesn't import transformers."""

import inspect
from functools import cache
from types import CellType, FunctionType
from typing import Any

from packaging.version import Version
from torch import nn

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


def empty_cache_layers() -> tuple[type, ...]:
    """The classes that hold a place in a cache for a layer that keeps nothing. Older releases have none."""
    from transformers import cache_utils

    return (cache_utils.DummyLayer,) if hasattr(cache_utils, "DummyLayer") else ()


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


def undecorated(value: Any) -> Any:
    """A model's function without transformers' decorators, which in older releases call GPU kernels on a CPU."""
    if isinstance(value, nn.Module) and inspect.isfunction(forward := type(value).forward):  # `kernels` makes it one
        value = inspect.getclosurevars(forward).nonlocals.get("func", value)
    while isinstance(value, FunctionType) and hasattr(value, "__wrapped__"):
        if not value.__globals__.get("__name__", "").startswith(("transformers.", "kernels.")):
            break
        value = value.__wrapped__
    return value


def is_output_recorder(hook: Any) -> bool:
    """Whether a forward hook is one of those that collect results such as `router_logits`, and change nothing."""
    return getattr(hook, "__module__", "") == "transformers.utils.output_capturing"


def cache_name() -> str:
    """What `generate` and a model's outputs call the cache."""
    from transformers.generation.utils import ALL_CACHE_NAMES

    return "cache" if "cache" in ALL_CACHE_NAMES else "past_key_values"


def mixers_cache(cache: Any, keywords: dict[str, Any]) -> Any:
    """Older releases pass a recurrent layer's cache under another name."""
    if cache is None:
        cache = keywords.get("cache_params")
    return keywords.get("past_key_values") if cache is None else cache


def count_token(cache: Any, layer: int) -> None:
    """After a convolution's state has been updated in place. Older releases don't count a layer's tokens."""
    if hasattr(cache, "increase_count"):
        cache.increase_count(layer, 0)


def states_to_record(cache: Any, layer: int) -> int:
    """For how many of the latest tokens the cache wants each one's recurrent state. Older releases want none."""
    return cache.get_recurrent_states_to_keep(layer) if hasattr(cache, "get_recurrent_states_to_keep") else 0


def call_falcon_norm(norm: Any, y: Any, gate: Any) -> Any:
    """In older releases this norm drops a length of 1 from y alone, and then mixes up the rows."""
    return norm(y.squeeze(1), gate.squeeze(1)).view(y.shape)


def types_whose_head_drops_keywords() -> tuple[str, ...]:
    """The model types whose `*ForCausalLM` keeps the marks of packing from its decoder."""
    return ("mamba", "falcon_mamba", "rwkv", *(("mamba2",) if _is_before("5.25.1") else ()))
