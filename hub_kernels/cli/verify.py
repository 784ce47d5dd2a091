"""`hub-kernels verify`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .. import cache
from ..build import workspace
from ..errors import KernelError
from ..formats.metadata import verify_build
from ..loader.importer import import_reference
from ..loader.request import Request, make_request
from ..loader.search import Search, package_of
from ..machine import this_machine
from ..sources.folder import installed_builds
from .common import Device, Json, Revision, Trust, Version, folder_hint, print_reports

if TYPE_CHECKING:
    import torch

Report = dict[str, object]


def verify(
    kernels: Annotated[list[str] | None, typer.Argument(help="By default all that are shipped.")] = None,
    version: Version = None,
    revision: Revision = None,
    device: Device = None,
    trust_remote_code: Trust = False,
    as_json: Json = False,
) -> None:
    """Check the digests of stored builds, and each native kernel against its reference, gradients included."""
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
    for failure in filter(None, map(cache.read_failure, scopes if requests else [""])):
        yield {"check": "access to the cache", "result": "failed", "detail": failure}
    for folder in folders:
        yield _checked(f"digest of {folder}", partial(verify_build, folder))
    for folder in (folder for scope in scopes for folder in cache.entry_folders(scope)):
        yield _checked(f"digest of {folder}", lambda: cache.read_entry(folder).verify())  # noqa: B023


def _against_reference(request: Request, device: "torch.device") -> Iterator[Report]:
    import torch

    from ..verification import Example, compare

    search = Search(request)
    try:
        native, found, _ = search.load_native()
    except KernelError as error:
        yield {"check": f"{request.name} loads", "result": "failed", "detail": f"{error}{folder_hint(request)}"}
        return
    yield {"check": f"{request.name} loads", "result": "ok", "detail": f"{found.build.variant}, {found.origin}"}
    examples = getattr(native, "example_calls", None) or _shipped_examples(found.build.name)
    plain = search.reference() if examples else None
    if not examples or not plain:
        lacking = "reference" if examples else "example_calls"
        yield {"check": f"{request.name} against its reference", "result": "skipped", "detail": f"it has no {lacking}"}
        return
    native.set_fallback_handler(_forbid_fallback)
    reference = import_reference(plain.build, plain.folder)
    torch.manual_seed(0)
    for example in (Example(*call) for call in examples(device)):
        functions = getattr(native, example.op), getattr(reference, example.op)
        yield _checked(f"{request.name}.{example}", partial(compare, example, *functions))


def _shipped_examples(name: str) -> "Callable[[torch.device], Iterator[Any]] | None":
    """For a build of a shipped kernel that has none of its own."""
    source = workspace.member(name)
    return import_reference(*package_of(source)[:2]).example_calls if source else None


def _forbid_fallback(op: str, reason: str) -> None:
    raise KernelError(f"{op} did not run natively: {reason}")


def _checked(check: str, run: Callable[[], object]) -> Report:
    try:
        detail = run()
    except Exception as error:  # A kernel may raise anything, and the other checks still run.
        return {"check": check, "result": "failed", "detail": str(error)}
    return {"check": check, "result": "ok", "detail": detail if isinstance(detail, str) else ""}
