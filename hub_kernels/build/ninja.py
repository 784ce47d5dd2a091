"""Runs a build's commands through ninja, with progress and a readable failure."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import KernelError
from ..locks import waiting
from .jobs import job_count, shared_jobs
from .progress import progress
from .toolchain import find_ninja

_STATUS = "hub-kernels-step "
_SHOWN_LINES = 60
_KILLED = re.compile(r"\bKilled\b|signal 9\b|code=137|out of memory|memory exhausted")


class Step(NamedTuple):
    label: str
    command: Sequence[str]
    output: Path
    after: Sequence[Path] = ()


def run_steps(steps: Sequence[Step], folder: Path, cwd: Path, title: str, *, verbose: bool = False) -> None:
    """Run commands in `cwd`. Their outputs, and ninja's own files, are in `folder`."""
    (folder / "build.ninja").write_text(ninja_text(steps, cwd), errors="surrogateescape")
    command, variables = _limited(find_ninja())
    environment = os.environ | variables | {"NINJA_STATUS": _STATUS, "TERM": "dumb", "TMPDIR": str(folder)}
    output = []
    with (
        progress(title, len(steps), plain=verbose) as advance,
        subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process,
    ):
        try:
            for line in _awaited(iter(process.stdout or ())):
                if line.startswith(_STATUS):
                    advance(line.removeprefix(_STATUS).strip())
                    continue
                output.append(line)
                if verbose:
                    sys.stderr.write(line)
        except BaseException:
            process.terminate()
            raise
    if process.returncode and output and "interrupted by user" in output[-1]:
        raise KeyboardInterrupt  # Python tells only the main thread, and this is no failure to remember.
    if process.returncode:
        raise KernelError(f"building {title} failed:\n{_failure(output)}")


def ninja_text(steps: Sequence[Step], cwd: Path) -> str:
    """Every build starts in an empty folder, so only outputs, whose names are ours, appear as ninja paths."""
    lines = ["rule run", "  command = $line", "  description = $label"]
    for step in steps:
        lines += [
            f"build {step.output.name}: run {' '.join(path.name for path in step.after)}",
            f"  line = {_escape(f'cd {shlex.quote(str(cwd))} && {shlex.join(step.command)}')}",
            f"  label = {_escape(step.label)}",
        ]
    return "\n".join(lines) + "\n"


def _limited(ninja: str) -> tuple[list[str], dict[str, str]]:
    """A command and variables that keep this build within its share of the machine."""
    shared = shared_jobs.get()
    if shared and _takes_tokens(ninja):
        return [ninja], {"MAKEFLAGS": f"--jobserver-auth=fifo:{shared.pipe}"}
    return [ninja, "-j", str(max(1, job_count() // (shared.builds if shared else 1)))], {}


def _takes_tokens(ninja: str) -> bool:
    version = subprocess.run([ninja, "--version"], capture_output=True, text=True, check=False).stdout
    return [int(part) for part in re.findall(r"\d+", version)] >= [1, 13]


def _awaited(lines: Iterator[str]) -> Iterator[str]:
    while True:
        with waiting():
            line = next(lines, None)
        if line is None:
            return
        yield line


def _escape(text: str) -> str:
    if re.search(r"[\r\n\0]", text):
        raise KernelError(f"expected no line break in a path or flag, got {text!r}")
    return text.replace("$", "$$")


def _failure(output: list[str]) -> str:
    """The compiler's words from the first failure on, without the long command line."""
    start = next((index for index, line in enumerate(output) if line.startswith("FAILED:")), 0)
    lines = [line for line in output[start:] if not line.startswith(("FAILED:", "cd ", "ninja: build stopped"))]
    first_error = next((index for index, line in enumerate(lines) if re.search(r"\berror\b", line)), 0)
    text = "".join(lines[max(0, first_error - 10) :][:_SHOWN_LINES]).rstrip()
    if _KILLED.search("".join(output)):
        text += "\nThe compiler was killed, probably for lack of memory. Try again with MAX_JOBS=1."
    return text
