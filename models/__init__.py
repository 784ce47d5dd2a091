"""Models and layers built on the ops. This folder is imported as `hub_kernels.models`.

Every name is imported at its first use, so the plain layers don't need transformers.
"""

from importlib import import_module
from typing import Any

# Each public name, and its module.
_HOMES: dict[str, str] = {}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return __all__
