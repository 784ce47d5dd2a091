"""Calls `hub_kernels.enable()` once the process has imported both transformers and torch.

`hub-kernels run` puts this folder on PYTHONPATH, so each Python below it starts with this module. That may be an older
Python, or one without our package. So the module stands alone, and imports next to nothing.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class Finder:
    """Follows the imports of the packages that `enable` needs whole, so that it never meets half of a module."""

    def __init__(self) -> None:
        self.importing: list[str] = []  # their modules that have begun and not ended, in any thread
        self.waiting = True

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not self.waiting or name.partition(".")[0] not in ("transformers", "torch", "hub_kernels"):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = Loader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None

    def execute(self, loader: Any, module: ModuleType) -> None:
        name = module.__name__
        self.importing.append(name)
        try:
            loader.exec_module(module)
        finally:
            self.importing.remove(name)
        if self.waiting and not self.importing and sys.modules.get("transformers") and sys.modules.get("torch"):
            self.waiting = False
            enable()


class Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any, finder: Finder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._finder.execute(self._loader, module)


def enable() -> None:
    try:
        import hub_kernels

        hub_kernels.enable()
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        if isinstance(error, ModuleNotFoundError) and error.name == "hub_kernels":
            reason = "it can't import hub_kernels; install hub-kernels for this Python"
        say(f"not enabled in process {os.getpid()}, which goes on with stock code. It runs {sys.executable}: {reason}")
    else:
        say(f"enabled in process {os.getpid()}")


def say(message: str) -> None:
    from contextlib import suppress

    with suppress(AttributeError, OSError, ValueError):  # A daemon's stream may be None, broken or closed.
        sys.stderr.write(f"hub-kernels: {message}\n")


def import_hidden_module() -> None:
    """Imports the `sitecustomize` that this one hides. If there is none, Python's start-up expects the ImportError."""
    folder = os.path.dirname(__file__)
    place = sys.path.index(folder)
    del sys.path[place], sys.modules[__name__]
    try:
        __import__(__name__)
    finally:
        sys.path.insert(place, folder)  # for programs that make their children's PYTHONPATH from this list


sys.meta_path.insert(0, Finder())
import_hidden_module()
