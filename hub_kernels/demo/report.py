"""Prints the demo's results: the model, the machine, where the kernels came from, and the task's table."""

import re
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..bench.report import BUSY
from .task import Task

_ORIGINS = {
    "installed": "from an installed wheel",
    "cache": "built or fetched earlier",
    "download": "fetched just now",
    "jit": "compiled just now",
    "reference": "plain PyTorch, no native code: `hub-kernels doctor` says why",
}


def show(task: Task, results: dict[str, Any], console: Console) -> None:
    grid = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for label, value in _facts(results):
        grid.add_row(label, Text(plain(value)))
    table, notes = task.present(results)
    console.print("", grid, "", table, "", *[BUSY] * results["machine_busy"], *notes, sep="\n")


def _facts(results: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "Model", results["model"] or "random weights, so the output is token ids, not text"
    yield "Device", f"{results['hardware']}, {results['dtype']}"
    if results["kernel"] is None:
        yield "Kernel", "none: `enable()` switches no layer of this model"
    for kernel in filter(None, [results["kernel"], *results["other_kernels"]]):
        layers = [row for row in results["layers"] if row["kernel"] == kernel["name"]]
        fallbacks = (f"\nbut {op} ran in plain PyTorch: {reason}" for op, reason in kernel["fallbacks"])
        yield "Kernel", f"{kernel['name']} {kernel['version']}, {kernel['variant']}"
        yield "Origin", f"{kernel['origin']} ({_ORIGINS[kernel['origin']]}){''.join(fallbacks)}"
        yield "Layers", ", ".join(map(_layer, layers)) or "none"
    yield "Prompt", results["prompt"]


def _layer(row: dict[str, Any]) -> str:
    return f"{row['count']} x {row['layer']}" + f" (stock code in {row['reason']})" * bool(row["reason"])


def plain(text: str) -> str:
    """Text from a user or a model, with the characters that a terminal would obey spelled out."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)
