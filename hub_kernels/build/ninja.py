"""Runs a build's commands through ninja, with progress and a readable failure."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..errors import KernelError
from ..locks import waiting
from .progress import progress
from .toolchain import find_ninja

_BYTES_PER_JOB = 3 << 30  # nvcc on a CUTLASS file, or g++ on all of ATen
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
    command = [find_ninja(), "-j", str(job_count())]
    environment = os.environ | {"NINJA_STATUS": _STATUS, "TERM": "dumb", "TMPDIR": str(folder)}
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


def job_count() -> int:
    if stated := os.environ.get("MAX_JOBS", "").strip():
        if not stated.isdecimal() or int(stated) < 1:
            raise KernelError(f"expected MAX_JOBS to be a positive number, got {stated!r}")
        return int(stated)
    return max(1, min(len(os.sched_getaffinity(0)), _free_memory() // _BYTES_PER_JOB))


def _awaited(lines: Iterator[str]) -> Iterator[str]:
    while True:
        with waiting():
            line = next(lines, None)
        if line is None:
            return
        yield line


def _free_memory() -> int:
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError):
        if match := re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text()):
            free = int(match[1]) << 10
    for container_limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            free = min(free, int(Path(container_limit).read_text()))
    return free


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
