"""How many compilers may run, and how builds that run side by side share them."""

import os
import re
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from io import FileIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from ..errors import KernelError

_BYTES_PER_JOB = 3 << 30  # nvcc on a CUTLASS file, or g++ on all of ATen


class SharedJobs(NamedTuple):
    """As with make's jobserver, each build has one job, and takes a byte from the pipe for each further one."""

    pipe: Path
    builds: int


shared_jobs: ContextVar[SharedJobs | None] = ContextVar("shared_jobs", default=None)


def job_count() -> int:
    if stated := os.environ.get("MAX_JOBS", "").strip():
        if not stated.isdecimal() or int(stated) < 1:
            raise KernelError(f"expected MAX_JOBS to be a positive number, got {stated!r}")
        return int(stated)
    return max(1, min(len(os.sched_getaffinity(0)), _free_memory() // _BYTES_PER_JOB))


def side_by_side(tasks: Iterable[Callable[[], object]]) -> None:
    """Run tasks in threads. All their builds together run at most `job_count()` compilers."""
    waiting, jobs = list(tasks), job_count()
    with TemporaryDirectory(prefix="hub-kernels-") as folder:
        shared = SharedJobs(Path(folder, "jobs"), min(len(waiting), jobs))
        os.mkfifo(shared.pipe)
        with FileIO(shared.pipe, "r+") as pipe:
            pipe.write(b"+" * min(jobs - shared.builds, 4096))  # more could fill the pipe
            threads = [threading.Thread(target=_work, args=(waiting, shared, pipe)) for _ in range(shared.builds)]
            try:
                for thread in threads:
                    thread.start()
                for thread in threads:
                    thread.join()
            finally:
                waiting.clear()


def _work(waiting: list[Callable[[], object]], shared: SharedJobs, pipe: FileIO) -> None:
    shared_jobs.set(shared)
    with suppress(IndexError, KeyboardInterrupt):  # The first is the end of the list.
        while True:
            waiting.pop()()
    with suppress(ValueError):  # An interrupt has closed it.
        pipe.write(b"+")


def _free_memory() -> int:
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError):
        if match := re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text()):
            free = int(match[1]) << 10
    for container_limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            free = min(free, int(Path(container_limit).read_text()))
    return free
