"""`hub-kernels install`, `export` and `lock`."""

from pathlib import Path
from typing import Annotated

import typer

from .. import settings
from ..errors import KernelError
from ..formats.filenames import distribution
from ..formats.lockfile import read_lock, write_lock
from ..formats.variants import Machine
from ..formats.versions import show
from ..loader.candidates import Found
from ..loader.request import Request, is_path, make_request
from ..loader.search import Search
from ..machine import described_machine, this_machine
from ..sources.export import export_build
from ..sources.shelf import without_secrets
from .common import (
    Device,
    Json,
    Revision,
    Sources,
    Trust,
    Version,
    build_report,
    folder_hint,
    print_json,
    print_reports,
)

Target = Annotated[
    str | None,
    typer.Option(help='Another machine, as `doctor` there prints it: "cuda=13.0,gpu=9.0,torch=2.11,glibc=2.31".'),
]


def install(
    kernels: Annotated[list[str], typer.Argument(help='Names, "org/repo" or paths.')],
    source: Sources = None,
    version: Version = None,
    revision: Revision = None,
    device: Device = None,
    target: Target = None,
    upgrade: Annotated[bool, typer.Option("--upgrade", help="Ask the sources even if the cache has a build.")] = False,
    trust_remote_code: Trust = False,
    as_json: Json = False,
) -> None:
    """Fetch or build kernels into the cache ahead of time, for images and offline hosts."""
    machine = _machine(target, device)
    reports = []
    for name in kernels:
        request = make_request(
            name,
            machine,
            version=version,
            revision=revision,
            trust_remote_code=trust_remote_code,
            sources=tuple(source) if source else None,
        )
        reports.append(build_report(*_install(request, upgrade=upgrade)))
    print_reports(reports, as_json=as_json)


def export(
    kernel: Annotated[str, typer.Argument(help='A name, "org/repo" or a path.')],
    out: Annotated[Path, typer.Option(help="The kernel's folder. The build goes into its build/.")],
    version: Version = None,
    device: Device = None,
    target: Target = None,
    trust_remote_code: Trust = False,
    as_json: Json = False,
) -> None:
    """Fetch or build a kernel, and write the folder that `kernels.get_local_kernel` reads."""
    request = make_request(kernel, _machine(target, device), version=version, trust_remote_code=trust_remote_code)
    build, folder, origin = _install(request, upgrade=False)
    print_reports([build_report(build, export_build(build, folder, out), origin)], as_json=as_json)


def _machine(target: str | None, device: str | None) -> Machine:
    if target and device:
        raise KernelError("--target describes another machine and --device this one. Give one of them.")
    return described_machine(target) if target else this_machine(device)


def _install(request: Request, *, upgrade: bool) -> Found:
    search = Search(request)
    try:
        found = search.install(refresh=upgrade)
    except KernelError as error:
        if hint := folder_hint(request):
            raise KernelError(f"{error}{hint}") from None
        raise
    # A mistyped source would otherwise look like a success.
    places = tuple(map(without_secrets, request.sources))
    if found.origin != "download" and any(label.endswith(places) for label, _ in search.trail.refused):
        typer.echo(f"note: no source supplied a wheel for {search.trail}", err=True)
    return _after_upgrade(request, found) if upgrade else found


def _after_upgrade(request: Request, fetched: Found) -> Found:
    """What the next process will load, which is not always what has just been fetched."""
    if request.pin:
        typer.echo(
            f"note: {settings.lock_file()} keeps {request.name} at {show(request.pin.version)}. "
            f"To move on, run `hub-kernels lock {request.name}` and install again.",
            err=True,
        )
    used = Search(request).install()
    if used.origin == "installed" and used.build.version < fetched.build.version:
        raise KernelError(
            f"{request.name} {show(fetched.build.version)} is in the cache now, but programs would still load "
            f"{show(used.build.version)}, because an installed wheel comes first: {used.folder}. Upgrade that wheel "
            f"with pip, or remove it with `pip uninstall {distribution(used.build)}`."
        )
    return fetched if used.folder == fetched.folder else used


def lock(
    kernels: Annotated[
        list[str] | None, typer.Argument(help='Names or "org/repo". By default all that are locked, at their newest.')
    ] = None,
    source: Sources = None,
    version: Version = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Pin versions and content hashes in hub-kernels.lock. A locked repo is a trusted one."""
    from ..loader.pinning import make_pin
    from ..sources import HUB_SCHEME

    project = settings.project_file("pyproject.toml")
    path = settings.lock_file() or (project.parent if project else Path.cwd()) / settings.LOCK_NAME
    pins = read_lock(path) if path.exists() else {}
    if not kernels and not pins:
        raise KernelError(f"{path} pins nothing yet. Name the kernels to lock, as in `hub-kernels lock moe`.")
    for name in kernels or list(pins):
        if is_path(name):
            raise KernelError(f'expected a kernel\'s name or "org/repo", got the path {name}')
        sources, wanted = tuple(source) if source else settings.sources(), version
        if not kernels:
            wanted = version or str(pins[name].version[0])
            sources += (HUB_SCHEME + pins[name].repo,) if pins[name].repo else ()
        request = make_request(
            name,
            this_machine("cpu"),
            version=wanted,
            revision=revision,
            trust_remote_code=True,
            sources=tuple(dict.fromkeys(sources)),
            use_lock=False,
        )
        pins[request.name] = make_pin(request)
    write_lock(path, pins)
    reports = [
        {"name": name, "version": show(pin.version), "builds": len(pin.builds), "source": bool(pin.sources)}
        | {"commit": pin.commit}
        for name, pin in pins.items()
    ]
    if as_json:
        print_json({"path": path, "kernels": reports})
    else:
        print_reports(reports, as_json=False)
        print(f"Wrote {path}")
