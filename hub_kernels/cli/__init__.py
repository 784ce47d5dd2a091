"""The `hub-kernels` command. Modules here import torch and the network only inside their commands."""

import sys

import typer

from .. import __version__
from ..errors import KernelError
from .bench import bench
from .build import build
from .demo import demo
from .hub import index, publish
from .install import export, install, lock
from .new import new
from .run import run
from .status import cache_command, doctor, list_command
from .verify import verify

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

# What follows the name of the program is its own, options too.
app.command(context_settings={"allow_interspersed_args": False})(run)
_for_authors = (new, build, publish, index)
for _command in (demo, *_for_authors, install, export, lock, list_command, doctor, verify, bench, cache_command):
    app.command(_command.__name__.removesuffix("_command"))(_command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", callback=_print_version, is_eager=True, help="Show the version."),
) -> None:
    """Build, publish, fetch and check kernels for PyTorch."""


def main() -> None:
    try:
        app(prog_name="hub-kernels")
    except (KernelError, OSError) as error:
        sys.exit(f"error: {error}")
