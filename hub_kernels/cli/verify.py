"""`hub-kernels verify`."""

from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .. import cache
from ..build import workspace
from ..errors import KernelError
from ..loader.importer import import_reference
from ..loader.request import Request, make_request
from ..loader.search import Search
from ..machine import this_machine
from ..metadata import verify_build
from ..sources.folder import installed_builds
from .common import Device, Json, Revision, Trust, Version, folder_hint, print_reports

if TYPE_CHECKING:
    import torch

# An error is the norm of the difference from a float64 run, over the norm of that run's result.
_TOLERANCES = {"torch.bfloat16": 2e-2, "torch.float16": 3e-3, "torch.float32": 1e-4, "torch.float64": 1e-10}

Report = dict[str, object]


def verify(
    kernels: Annotated[list[str] | None, typer.Argument(help="By default all that are shipped.")] = None,
    version: Version = None,
    revision: Revision = None,
    device: Device = None,
    trust_remote_code: Trust = False,
    as_json: Json = False,
) -> None:
    """Check the digests of stored builds, and each native kernel against its reference on this hardware."""
    import torch

    machine = this_machine(device)
    requests = [
        make_request(name, machine, version=version, revision=revision, trust_remote_code=trust_remote_code)
        for name in kernels or workspace.members()
    ]
    reports = list(_digests(requests if kernels else None))
    for request in requests:
        reports += _against_reference(request, torch.device(device or machine.backend))
    print_reports(reports, as_json=as_json)
    if any(report["result"] == "failed" for report in reports):
        raise typer.Exit(1)


def _digests(requests: list[Request] | None) -> Iterator[Report]:
    if requests is None:
        folders, scopes = installed_builds(), cache.scopes()
    else:
        folders = [
            folder for one in requests for folder in (installed_builds(one.name) if one.by_name else one.folders)
        ]
        scopes = [one.scope for one in requests if one.scope]
    for folder in folders:
        yield _checked(f"digest of {folder}", partial(verify_build, folder))
    for folder in (folder for scope in scopes for folder in cache.entry_folders(scope)):
        yield _checked(f"digest of {folder}", lambda: cache.read_entry(folder).verify())  # noqa: B023


def _against_reference(request: Request, device: "torch.device") -> Iterator[Report]:
    import torch

    from ..ops._examples import EXAMPLE_CALLS

    search = Search(request)
    try:
        native, found, _ = search.load_native()
    except KernelError as error:
        yield {"check": f"{request.name} loads", "result": "failed", "detail": f"{error}{folder_hint(request)}"}
        return
    yield {"check": f"{request.name} loads", "result": "ok", "detail": f"{found.build.variant}, {found.origin}"}
    examples = getattr(native, "example_calls", None) or EXAMPLE_CALLS.get(found.build.name)
    plain = search.reference() if examples else None
    if not examples or not plain:
        lacking = "reference" if examples else "example_calls"
        yield {"check": f"{request.name} against its reference", "result": "skipped", "detail": f"it has no {lacking}"}
        return
    native.set_fallback_handler(_forbid_fallback)
    reference = import_reference(plain.build, plain.folder)
    torch.manual_seed(0)
    for function, args, kwargs in examples(device):
        first = next((f" {list(arg.shape)} {arg.dtype}" for arg in args if isinstance(arg, torch.Tensor)), "")
        yield _checked(
            f"{request.name}.{function}{first}", partial(_compare, native, reference, function, args, kwargs)
        )


def _compare(native: ModuleType, reference: ModuleType, function: str, args: Any, kwargs: Any) -> str:
    import torch
    from torch.utils._pytree import tree_leaves, tree_map_only

    def widen(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(
            torch.promote_types(tensor.dtype, torch.float64) if _inexact(tensor) else tensor.dtype, copy=True
        )

    wide_args, wide_kwargs = tree_map_only(torch.Tensor, widen, (args, kwargs))
    results = [getattr(native, function)(*args, **kwargs), getattr(reference, function)(*wide_args, **wide_kwargs)]
    got, expected = ([leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)] for result in results)
    if not got or [tensor.shape for tensor in got] != [tensor.shape for tensor in expected]:
        raise KernelError(f"expected results of shapes {[list(one.shape) for one in expected]}, and at least one")
    errors = []
    for ours, truth in zip(got, expected, strict=True):
        difference = (widen(ours) - truth).abs().double().norm() if _inexact(ours) else (ours != truth).double().norm()
        size = (truth.abs() if _inexact(truth) else truth).double().norm()
        errors.append(float(difference / size.clamp_min(1e-300)))
        tolerance = _TOLERANCES.get(str(ours.real.dtype), 0.0)
        if not errors[-1] <= tolerance:
            raise KernelError(f"expected a relative error of at most {tolerance:g}, got {errors[-1]:.2g}")
    return f"relative error {max(errors):.2g}"


def _inexact(tensor: "torch.Tensor") -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _forbid_fallback(op: str, reason: str) -> None:
    raise KernelError(f"{op} did not run natively: {reason}")


def _checked(check: str, run: Callable[[], object]) -> Report:
    try:
        detail = run()
    except Exception as error:  # A kernel may raise anything, and the other checks still run.
        return {"check": check, "result": "failed", "detail": str(error)}
    return {"check": check, "result": "ok", "detail": detail if isinstance(detail, str) else ""}
