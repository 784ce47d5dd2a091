"""Finds and loads kernels, and remembers what this process has loaded."""

import warnings
from types import ModuleType
from typing import TYPE_CHECKING

from .. import locks, settings
from ..errors import FallbackWarning, KernelError
from ..formats.variants import Machine
from ..formats.versions import show
from ..machine import this_machine
from .request import Name, Request, canonical, make_request
from .search import Resolution, Search

if TYPE_CHECKING:
    import torch

    from .record import LoadedKernel

    Device = torch.device | str | int | None


class _Fallbacks:
    """The handler through which a native build reports the calls that it cannot take."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.seen: dict[tuple[str, str], None] = {}

    def __call__(self, op: str, reason: str) -> None:
        if settings.strict():
            raise KernelError(f"{op} cannot run natively, and HUB_KERNELS_STRICT=1 forbids the reference: {reason}")
        if (op, reason) not in self.seen:
            self.seen[op, reason] = None
            warnings.warn(f"{self.name}: {op} runs in plain PyTorch: {reason}", FallbackWarning, stacklevel=4)


# Failures are kept too, so that a model of many layers makes one attempt.
_outcomes: dict[tuple[str, Machine, tuple[object, ...]], Resolution | KernelError] = {}
_fallbacks: dict[ModuleType, _Fallbacks] = {}


def get_kernel(
    name: Name,
    *,
    version: int | str | None = None,
    revision: str | None = None,
    device: "Device" = None,
    trust_remote_code: bool = False,
) -> ModuleType:
    """Load a kernel's Python package: from an installed wheel, the cache, a source, a build, or as its reference.

    Args:
        name: a kernel's name such as "moe", a Hub repo "org/repo", or a path to a kernel's source or build.
        version: a major version such as 1, or a range such as ">=1.2,<2".
        revision: a branch, tag or commit of a Hub repo.
        device: where its tensors will be. By default the current GPU, or else the CPU.
        trust_remote_code: allow a Hub repo that is not configured, locked or from a trusted publisher.

    Raises:
        KernelError: nothing could be loaded. The message lists each candidate and why it was refused.
    """
    with locks.working():
        machine = this_machine(device)
        request = make_request(name, machine, version=version, revision=revision, trust_remote_code=trust_remote_code)
        outcome = _outcome(request, version)
    if isinstance(outcome, KernelError):
        raise outcome.with_traceback(None)
    return outcome.module


def has_kernel(
    name: Name,
    *,
    version: int | str | None = None,
    revision: str | None = None,
    device: "Device" = None,
    trust_remote_code: bool = False,
) -> bool:
    """Is a native build to be had without compiling? Sources are asked, but nothing is downloaded. Never raises."""
    try:
        with locks.working():
            request = make_request(
                name, this_machine(device), version=version, revision=revision, trust_remote_code=trust_remote_code
            )
            return Search(request).foresee() in ("installed", "cache", "download")
    except Exception:
        return False


def explain(name: Name, *, device: "Device" = None) -> str:
    """Each candidate, and why it was taken or refused: as it happened, or else as it would happen now."""
    try:
        machine = this_machine(device)
        reports = [
            str(outcome) if isinstance(outcome, KernelError) else _report(outcome)
            for (loaded_name, loaded_on, _), outcome in list(_outcomes.items())
            if loaded_name == canonical(name) and (device is None or loaded_on == machine)
        ]
        if reports:
            return "\n".join(dict.fromkeys(reports))
        with locks.working():
            search = Search(make_request(name, machine))
            search.foresee()
        return str(search.trail)
    except KernelError as error:
        return str(error)


def loaded() -> "list[LoadedKernel]":
    """One record for each build that this process has loaded."""
    from .record import LoadedKernel  # Making a dataclass is slow enough to show in a warm load.

    records: dict[ModuleType, LoadedKernel] = {}
    for outcome in list(_outcomes.values()):
        if isinstance(outcome, Resolution) and outcome.module not in records:
            build, path, origin = outcome.found
            records[outcome.module] = LoadedKernel(
                build.name, show(build.version), str(build.variant), path, origin, _fallbacks_of(outcome.module)
            )
    return list(records.values())


def _outcome(request: Request, version: int | str | None) -> Resolution | KernelError:
    switches = (settings.jit(), settings.disabled(), settings.strict(), settings.offline(), settings.cache_folder())
    asked = (version, request.query.revision, request.scope, request.archs, request.sources, request.trusted)
    key = (
        request.stands_for or request.name,
        request.machine,
        (request.name, *switches, *asked, repr(request.pin)),
    )
    with locks.thread_lock(key):
        if key not in _outcomes:
            try:
                _outcomes[key] = _watched(Search(request).load())
            except KernelError as error:
                _outcomes[key] = error
        return _outcomes[key]


def _watched(resolution: Resolution) -> Resolution:
    module = resolution.module
    if resolution.found.origin != "reference" and hasattr(module, "set_fallback_handler"):
        module.set_fallback_handler(_fallbacks.setdefault(module, _Fallbacks(resolution.found.build.name)))
    return resolution


def _fallbacks_of(module: ModuleType) -> tuple[tuple[str, str], ...]:
    return tuple(_fallbacks[module].seen) if module in _fallbacks else ()


def _report(resolution: Resolution) -> str:
    lines = (f"{op} ran in plain PyTorch: {reason}" for op, reason in _fallbacks_of(resolution.module))
    return "\n  ".join([str(resolution.trail), *lines])
