"""What the commands share: options, and output for people or as JSON."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

Json = Annotated[bool, typer.Option("--json", help="Report as JSON.")]
Sources = Annotated[
    list[str] | None,
    typer.Option("--source", help="A folder of wheels, hf://org/repo or an index URL. Replaces the configured ones."),
]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Allow Hub repos that are not otherwise trusted.")]
Device = Annotated[str | None, typer.Option(help="As in cpu or cuda:1. By default the GPU, or else the CPU.")]


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2, default=str))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=1000)).print(table)
