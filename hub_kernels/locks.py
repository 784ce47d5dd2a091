"""Locks between threads and between processes. Each is for one name, and a forked child inherits none of them.

A child also lacks its parent's other threads, and would hang on an import or a pipe that one of them left half made.
So a fork waits until each loading thread is done, or is `waiting` for a compiler, a server or a lock.
"""

import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from io import FileIO
from pathlib import Path

_QUIET_SECONDS = 1
_LONGEST_WAIT_SECONDS = 3600
_LONGEST_FORK_DELAY_SECONDS = 30

_changed = threading.Condition()  # guards all below, and is never held through work
_owners: dict[Hashable, int] = {}
_working: set[int] = set()
_forking: set[int] = set()
_files: set[FileIO] = set()


def working() -> AbstractContextManager[None]:
    """Delay forks by other threads."""
    return _marked(working=True)


def waiting() -> AbstractContextManager[None]:
    """Allow forks, in the midst of `working`."""
    return _marked(working=False)


@contextmanager
def thread_lock(name: Hashable) -> Iterator[None]:
    """Reentrant, since a kernel may load another as it is imported."""
    me = threading.get_ident()
    outermost = _owners.get(name) != me
    try:
        with waiting() if _owners.setdefault(name, me) != me else working(), _changed:
            _changed.wait_for(lambda: _owners.setdefault(name, me) == me)
        yield
    finally:
        with _changed:
            if outermost and _owners.get(name) == me:
                del _owners[name]
                _changed.notify_all()


@contextmanager
def file_lock(path: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    """It ends with its holder. Where the file cannot be locked, or after an hour, the block runs without it."""
    file = None
    try:
        with suppress(OSError, ImportError):
            path.parent.mkdir(parents=True, exist_ok=True)
            _files.add(file := FileIO(path, "a"))
            if not _lock(file, _QUIET_SECONDS):
                on_wait()
                _lock(file, _LONGEST_WAIT_SECONDS)
        yield
    finally:
        if file:
            file.close()
            _files.discard(file)


def _lock(file: FileIO, seconds: float) -> bool:
    import fcntl

    deadline = time.monotonic() + seconds
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if time.monotonic() > deadline:
            return False
        with waiting():
            time.sleep(0.05)


@contextmanager
def _marked(*, working: bool) -> Iterator[None]:
    before = threading.get_ident() in _working
    try:
        _mark(working)
        yield
    finally:
        _mark(before)


def _mark(working: bool) -> None:
    me = threading.get_ident()
    with _changed:
        if not working:
            _working.discard(me)
            _changed.notify_all()
        elif me not in _working:
            _changed.wait_for(lambda: not _forking)
            _working.add(me)


def _before_fork() -> None:
    _changed.acquire()
    _forking.add(threading.get_ident())
    # The wait has an end, since a loading thread may need something that the forking one holds.
    _changed.wait_for(lambda: _working <= _forking, _LONGEST_FORK_DELAY_SECONDS)


def _after_fork() -> None:
    with suppress(RuntimeError):  # This module was imported after the fork began.
        _forking.discard(threading.get_ident())
        _changed.notify_all()
        _changed.release()


def _in_child() -> None:
    global _changed
    _changed = threading.Condition()
    for file in _files:
        file.close()  # The parent keeps its lock.
    for held in (_owners, _working, _forking, _files):
        held.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
