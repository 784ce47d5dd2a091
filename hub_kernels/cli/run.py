"""`hub-kernels run`."""

import os
import signal
from pathlib import Path
from typing import Annotated

import typer

from ..errors import KernelError

_STARTUP = str(Path(__file__).parents[1] / "startup")
# The exit statuses of a shell.
_NOT_EXECUTABLE, _NOT_FOUND = 126, 127


def run(command: Annotated[list[str], typer.Argument(help="The program and its arguments, after `--`.")]) -> None:
    """Run any Python program, and its child processes, as if they called hub_kernels.enable()."""
    if os.pathsep in _STARTUP:
        raise KernelError(
            f"expected hub-kernels in a folder that PYTHONPATH can name, got {_STARTUP}; "
            f"install it at a path without {os.pathsep!r}"
        )
    inherited = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    search_path = os.pathsep.join([_STARTUP, *(folder for folder in inherited if folder != _STARTUP)])
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the program would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        # The program takes this process's place, and so its signals, streams and exit status.
        os.execvpe(command[0], command, os.environ | {"PYTHONPATH": search_path})
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        advice = "name a program on PATH, as in `hub-kernels run -- python train.py`"
        typer.echo(f"error: expected a program to run, got {command[0]!r} ({reason}); {advice}", err=True)
        raise typer.Exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE) from None
