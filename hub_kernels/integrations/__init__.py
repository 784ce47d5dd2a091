"""Makes stock transformers models use our kernels.

An adapter is a module of this package, named after its kernel, with the functions `enable(model)` and `disable(model)`.
It is imported when first needed, because it imports transformers.
"""

import sys
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType

from packaging.version import Version
from torch import nn

__all__ = ["disable", "enable"]

_DEFAULT = ("moe", "mra", "ssm")
_ADAPTERS = (*_DEFAULT, "rowwise")
_WITHOUT_ADAPTER = ("gemm",)
_OLDEST_TRANSFORMERS = "5.17"


def enable(model: nn.Module | None = None, *, kernels: str | Iterable[str] | None = None) -> None:
    """Make transformers models use our kernels. No kernel is loaded or built before a model's first forward pass.

    Args:
        model: the one model to switch, whatever it used before. By default every model is switched, present and future,
            except where an implementation was asked for by name, as with `experts_implementation="eager"`.
        kernels: the names of the kernels to use. By default, all but "rowwise", which swaps the `nn.LayerNorm`s of one
            model.
    """
    _check_model(model)
    names = _names(kernels)
    if set(names) & set(_DEFAULT) and (error := transformers_error()):
        raise error
    # "rowwise" is the one that can refuse, so it goes first and a refusal leaves everything as it was.
    for name in sorted(names, key=lambda name: name != "rowwise"):
        _adapter(name).enable(model)
    if sys.modules.get("transformers") and not transformers_error():
        import_module("hub_kernels.models.mamba3")  # which registers it with the Auto classes


def disable(model: nn.Module | None = None) -> None:
    """Undo `enable`: for all models, or for this one while the others keep our kernels."""
    _check_model(model)
    for name in ("rowwise",) if transformers_error() else _ADAPTERS:
        _adapter(name).disable(model)


def _adapter(name: str) -> ModuleType:
    return import_module(f"{__name__}.{name}")


def transformers_error() -> ImportError | None:
    """Why the adapters for transformers' models can't be used, if they can't."""
    expected = f"expected transformers {_OLDEST_TRANSFORMERS} or later"
    try:
        import transformers
    except ModuleNotFoundError as error:
        if error.name != "transformers":
            raise
        return ModuleNotFoundError(f"{expected}, got none; run `pip install transformers`", name=error.name)
    if Version(transformers.__version__).release < Version(_OLDEST_TRANSFORMERS).release:
        return ImportError(f"{expected}, got {transformers.__version__}; run `pip install --upgrade transformers`")
    return None


def _check_model(model: object) -> None:
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(
            f"expected a model (a torch.nn.Module) or None, got {type(model).__name__}; "
            "pass a pipeline's model as pipe.model, and names of kernels as kernels=[...]"
        )


def _names(kernels: str | Iterable[str] | None) -> list[str]:
    if kernels is None:
        return list(_DEFAULT)
    if not isinstance(kernels, Iterable):
        raise TypeError(f"expected kernels as a list of names, such as {list(_ADAPTERS)}, got {kernels!r}")
    names = [kernels] if isinstance(kernels, str) else list(kernels)
    for name in names:
        if name not in _ADAPTERS:
            problem = "has no transformers adapter in this release" if name in _WITHOUT_ADAPTER else "is unknown"
            raise ValueError(f"expected kernels among {list(_ADAPTERS)}, got {name!r}, which {problem}; leave it out")
    return names
