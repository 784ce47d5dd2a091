"""Shows how far builds are: a bar for each on a terminal, and otherwise a line for each step."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ..errors import announce
from ..locks import thread_lock

if TYPE_CHECKING:
    from rich.progress import Progress

# A terminal has room for one live display, so a process's builds share it. A forked child makes its own.
_displays: dict[int, "Progress"] = {}


@contextmanager
def progress(title: str, total: int, *, plain: bool = False) -> Iterator[Callable[[str], None]]:
    """Gives a function to call with the label of each finished step."""
    if plain or not (hasattr(sys.stderr, "isatty") and sys.stderr.isatty()):
        announce(f"building {title}")
        counts = iter(range(1, total + 1))
        yield lambda label: announce(f"[{next(counts, total)}/{total}] {label} ({title})")
        return
    with thread_lock(__name__):
        display = _displays[os.getpid()] = _displays.get(os.getpid()) or _new_display()
        display.console.out(f"hub-kernels: building {title}", highlight=False)
        task = display.add_task(title, total=total)
        display.start()
    try:
        yield lambda label: display.update(task, advance=1, description=f"{title}: {label}")
    finally:
        with thread_lock(__name__):
            if len(display.tasks) == 1:
                _displays.pop(os.getpid()).stop()
            display.remove_task(task)


def _new_display() -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    # The streams belong to the whole process, so they are not redirected.
    return Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False
    )
