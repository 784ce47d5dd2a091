"""`hub-kernels list`, `doctor` and `cache`."""

import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from .. import __version__, cache, settings
from ..build import workspace
from ..errors import KernelError
from ..formats.metadata import read_build
from ..formats.variants import UNIVERSAL, Build
from ..formats.versions import show
from ..loader.request import make_request
from ..loader.search import Search
from ..machine import target_text, this_machine
from ..sources.folder import installed_builds
from ..sources.shelf import without_secrets
from .common import Device, Json, Trust, build_report, folder_hint, print_json, print_reports

_SECONDS_A_DAY = 24 * 3600


def list_command(as_json: Json = False) -> None:
    """List the kernels on this machine: shipped as source, installed as wheels, or in the cache."""
    sources = filter(None, map(workspace.member, workspace.members()))
    reports = [build_report(Build(one.name, one.version, UNIVERSAL), one.folder, "source") for one in sources]
    stored = [(folder, "installed") for folder in installed_builds()]
    stored += [(entry.payload, "cache") for scope in cache.scopes() for entry in cache.entries(scope, "build")]
    for folder, origin in stored:
        with suppress(KernelError):  # `verify` reports these.
            reports.append(build_report(read_build(folder), folder, origin))
    print_reports(reports, as_json=as_json)
    _check_cache_was_read()


def doctor(
    kernels: Annotated[list[str] | None, typer.Argument(help="By default all that are shipped.")] = None,
    device: Device = None,
    trust_remote_code: Trust = False,
    as_json: Json = False,
) -> None:
    """Show the machine, the tools, and what each kernel would load and why. Nothing is downloaded or built."""
    from ..build import toolchain

    machine = this_machine(device)
    facts = {
        "hub-kernels": __version__,
        "machine": str(machine),
        "target": target_text(machine),
        "compiler": _or_reason(lambda: toolchain.find_cxx().identity.partition("\n")[0]),
        "nvcc": _or_reason(lambda: f"{show((cuda := toolchain.find_cuda(machine.cuda)).version)} in {cuda.home}"),
        "ninja": _or_reason(toolchain.find_ninja),
        "cache": str(settings.cache_folder()),
        "sources": ", ".join(map(without_secrets, settings.sources())) or None,
        "stand-ins": ", ".join(f"{repo}={kernel}" for repo, kernel in settings.stand_ins().items()) or None,
        "lock": settings.lock_file(),
    }
    outlook = {}
    for name in kernels or workspace.members():
        search = Search(make_request(name, machine, trust_remote_code=trust_remote_code))
        origin = search.foresee()
        hint = "" if origin else folder_hint(search.request)
        outlook[name] = {"origin": origin, "explanation": f"{search.trail}{hint}"}
    if as_json:
        print_json(facts | {"kernels": outlook})
    else:
        print(*(f"{key:<12} {value or 'none'}" for key, value in facts.items()), sep="\n")
        print(*(f"\n{kernel['explanation']}" for kernel in outlook.values()), sep="\n")
    if not all(kernel["origin"] for kernel in outlook.values()):
        raise typer.Exit(1)


def cache_command(
    prune: Annotated[
        bool, typer.Option("--prune", help="Remove what is damaged, replaced or left over, and object files.")
    ] = False,
    older_than: Annotated[
        float | None, typer.Option(min=0, metavar="DAYS", help="Prune, and also remove what was added this long ago.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show what the cache holds and its size, or prune it."""
    before = _size(cache.root())
    if prune or older_than is not None:
        _prune(older_than)
    parts = {scope.replace("@", "/"): cache.entry_folders(scope) for scope in cache.scopes()}
    parts |= {"(object files)": cache.children(cache.objects_folder()), "(unfinished)": cache.workspaces()}
    rows = [{"name": name, "entries": len(paths), "bytes": sum(map(_size, paths))} for name, paths in parts.items()]
    rows = [row for row in rows if row["entries"]]
    total = _size(cache.root())
    if as_json:
        print_json({"path": settings.cache_folder(), "bytes": total, "freed": before - total, "contents": rows})
    else:
        print_reports(rows, as_json=False)
        freed = f", after freeing {(before - total) / 1e6:.1f} MB" if prune or older_than is not None else ""
        print(f"{total / 1e6:.1f} MB in {settings.cache_folder()}{freed}")
    _check_cache_was_read()


def _check_cache_was_read() -> None:
    if failure := cache.read_failure():
        raise KernelError(f"this report leaves out part of the cache: {failure}")


def _prune(older_than_days: float | None) -> None:
    for folder in (*cache.workspaces(abandoned=True), cache.objects_folder()):
        shutil.rmtree(folder, ignore_errors=True)
    oldest_kept = 0.0 if older_than_days is None else time.time() - older_than_days * _SECONDS_A_DAY
    for scope in cache.scopes():
        kept = set()
        # An entry that this user can't read is not damaged, and may serve its owner.
        readable = [folder for folder in cache.entry_folders(scope) if not cache.read_failure_under(folder)]
        for folder in sorted(readable, key=lambda path: -path.stat().st_mtime_ns):
            role = _role(folder) if folder.stat().st_mtime >= oldest_kept else None
            if role is None or role in kept:
                cache.remove(folder)
            kept.add(role)


def _role(folder: Path) -> object:
    """A later build of the same version, for the same machines and from the same place, replaces an earlier one."""
    if not cache.is_sound(folder):
        return None
    entry = cache.read_entry(folder)
    return (read_build(entry.payload)[:4], entry.provenance) if entry.kind == "build" else folder


def _size(path: Path) -> int:
    total = 0
    for file in (path, *path.rglob("*")):
        with suppress(OSError):
            total += file.stat().st_size if file.is_file() else 0
    return total


def _or_reason(find: Callable[[], str]) -> str:
    try:
        return find()
    except KernelError as error:
        return str(error)
