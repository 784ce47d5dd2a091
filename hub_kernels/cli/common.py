"""What the commands share: options, and output for people or as JSON."""

import json
from collections.abc import Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..formats.variants import Build
from ..formats.versions import show

if TYPE_CHECKING:
    from ..loader.request import Request

Json = Annotated[bool, typer.Option("--json", help="Report as JSON.")]
Sources = Annotated[
    list[str] | None,
    typer.Option("--source", help="A folder of wheels, hf://org/repo or an index URL. Replaces the configured ones."),
]
Version = Annotated[str | None, typer.Option(help='A major version such as 1, or a range such as ">=1.2,<2".')]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of a Hub repo.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Allow Hub repos that are not otherwise trusted.")]
Device = Annotated[str | None, typer.Option(help="As in cpu or cuda:1. By default the GPU, or else the CPU.")]


class Dtype(StrEnum):
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2, default=str))


def print_reports(reports: Sequence[Mapping[str, object]], *, as_json: bool) -> None:
    """A list of JSON objects, or a table with a column for each key."""
    if as_json:
        print_json(reports)
    if as_json or not reports:
        return

    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(key, overflow="fold") for key in reports[0]), box=None, pad_edge=False)
    for report in reports:
        table.add_row(*(Text(" ".join(cell) if isinstance(cell, list) else str(cell)) for cell in report.values()))
    console = Console()
    (console if console.is_terminal else Console(width=1000)).print(table)


def folder_hint(request: "Request") -> str:
    """A line to add to a failure. A bare word is a kernel's name, even beside a folder of that name."""
    if request.by_name and Path(request.name).is_dir():
        return f"\n{request.name} was taken as a kernel's name. For the folder, write ./{request.name}"
    return ""


def build_report(build: Build, folder: Path, origin: str) -> dict[str, object]:
    return {
        "name": build.name,
        "version": show(build.version),
        "variant": str(build.variant),
        "archs": [str(arch) for arch in build.archs],
        "origin": origin,
        "path": folder,
    }
