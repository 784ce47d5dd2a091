"""Fast kernels for transformers models that always load.

Every name here is imported at its first use, so importing the package costs nothing and cannot fail on a kernel.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import models, ops
    from .errors import FallbackWarning, KernelError
    from .integrations import disable, enable, report
    from .integrations.packed.config import PackedConfig
    from .loader import explain, get_kernel, has_kernel, loaded

__version__ = "0.1.0"
__all__ = [
    "FallbackWarning",
    "KernelError",
    "PackedConfig",
    "disable",
    "enable",
    "explain",
    "get_kernel",
    "has_kernel",
    "loaded",
    "models",
    "ops",
    "report",
]

_SUBPACKAGES = ("models", "ops")
_HOMES = {
    "FallbackWarning": "errors",
    "KernelError": "errors",
    "PackedConfig": "integrations.packed.config",
    "disable": "integrations",
    "enable": "integrations",
    "explain": "loader",
    "get_kernel": "loader",
    "has_kernel": "loader",
    "loaded": "loader",
    "report": "integrations",
}


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
