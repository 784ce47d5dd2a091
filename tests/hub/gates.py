"""Holds a build or a thread at a known point. Tests wait for events, never for a time."""

import time
from concurrent.futures import Future
from threading import Thread

from ..harness import HUNG_SECONDS
from .fixtures import write


def gated_compiler(folder):
    """Writes its pid to `started`, and makes a file in `running`. It compiles only once `go` exists."""
    (folder / "running").mkdir()
    script = f"""#!/bin/sh
[ "$1" = --version ] && exec g++ --version
echo $$ > {folder}/pid$$ && mv {folder}/pid$$ {folder}/started && touch {folder}/running/$$
while [ -e {folder}/running ] && [ ! -e {folder}/go ]; do sleep 0.05; done
exec g++ "$@"
"""
    write(folder / "cxx", script).chmod(0o755)
    return str(folder / "cxx")


def wait_until(condition):
    deadline = time.monotonic() + HUNG_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def in_thread(function, *args, **kwargs):
    """Returns a function that waits for the result. A thread that hangs does not keep the process alive."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return lambda: future.result(HUNG_SECONDS)
