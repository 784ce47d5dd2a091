"""Sends the loads that transformers makes through Hugging Face's `kernels` to our loader.

That covers `use_kernels=True`, `KernelConfig`, attention by a Hub id, and the loads in modeling code.
"""

import inspect
import os
import re
import sys
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from .. import loader, settings
from ..build.manifest import MANIFEST
from ..errors import FallbackWarning, KernelError
from ..loader.claims import is_claimed
from ..sources import HUB_SCHEME
from ._hooks import wrap

_on = False


class NoBuild(KernelError, FileNotFoundError):
    """`kernels` raises the second when no variant fits, and transformers then runs its own code."""


def turn_on() -> None:
    global _on
    _install()
    _on = True


def turn_off() -> None:
    global _on
    _on = False


@cache
def _install() -> None:
    from transformers.integrations import hub_kernels as theirs

    if not hasattr(theirs, "get_kernel_hub"):  # It has no version of `kernels` that it can use.
        return
    import kernels

    wrap(theirs, "get_kernel_hub", _get_kernel)
    wrap(kernels, "get_kernel", _get_kernel)
    for repository in filter(None, (getattr(kernels, name, None) for name in ("LayerRepository", "FuncRepository"))):
        wrap(sys.modules[repository.__module__], "get_kernel", _get_kernel)
        wrap(sys.modules[repository.__module__], "get_local_kernel", _get_local_kernel)
        if hasattr(repository, "_resolve_revision"):  # as in the `kernels` of our oldest transformers
            wrap(repository, "_resolve_revision", _resolve_revision)


def _get_kernel(original: Callable[..., ModuleType], *args: Any, **kwargs: Any) -> ModuleType:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    repo = given["repo_id"]
    if not _on or _is_overridden(repo):
        return original(*args, **kwargs)
    wanted = _wanted(repo, given)
    if is_claimed(HUB_SCHEME + repo, **wanted):
        return _ours(HUB_SCHEME + repo, wanted)
    try:
        return original(*args, **kwargs)
    except FileNotFoundError as error:
        try:  # No variant fits, but the repo may have a wheel or the source.
            return loader.get_kernel(HUB_SCHEME + repo, **wanted)
        except KernelError as ours:
            error.add_note(f"hub-kernels: {ours}")
        raise


def _get_local_kernel(original: Callable[..., ModuleType], path: Path, *args: Any, **kwargs: Any) -> ModuleType:
    try:
        return original(path, *args, **kwargs)
    except FileNotFoundError:
        if not (_on and (path / MANIFEST).is_file()):
            raise
    return _ours(path, {"device": _device(kwargs.get("backend"))})


def _resolve_revision(original: Callable[[Any], str], repository: Any) -> str:
    """The original asks the Hub for a version's commit."""
    repo, version = repository._repo_id, repository._version
    wanted = _wanted(repo, {"version": version, "trust_remote_code": repository._trust_remote_code})
    is_ours = _on and version is not None and is_claimed(HUB_SCHEME + repo, **wanted)
    return f"v{version}" if is_ours else original(repository)


def _ours(name: str | Path, wanted: dict[str, Any]) -> ModuleType:
    try:
        return loader.get_kernel(name, **wanted)
    except KernelError as error:
        if settings.strict():
            raise
        warnings.warn(f"transformers goes without a kernel: {error}", FallbackWarning, stacklevel=2)
        raise NoBuild(str(error)) from None


def _wanted(repo: str, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `kernels.get_kernel` as ours."""
    version, revision, trust = given.get("version"), given.get("revision"), given.get("trust_remote_code")
    if version is None and (branch := re.fullmatch(r"v([0-9]+)", revision or "")):
        version, revision = int(branch[1]), None
    return {
        "version": version,
        "revision": revision,
        "device": _device(given.get("backend")),
        "trust_remote_code": trust is True or (isinstance(trust, list) and repo in trust),
    }


def _device(backend: str | None) -> str:
    if backend:
        return {"rocm": "cuda", "metal": "mps"}.get(backend, backend)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator else "cpu"


def _is_overridden(repo: str) -> bool:
    return any(entry.partition("=")[0] == repo for entry in os.environ.get("LOCAL_KERNELS", "").split(":"))
