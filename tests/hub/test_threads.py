"""Loads from several threads, and processes that are forked meanwhile."""

import fcntl
import io
import os
import signal
import sys
import threading
from functools import partial
from types import SimpleNamespace

import pytest

from hub_kernels import get_kernel, loaded, locks
from hub_kernels.build import ninja
from hub_kernels.build.jobs import side_by_side
from hub_kernels.loader.request import make_request
from hub_kernels.loader.search import Search
from hub_kernels.machine import this_machine

from .fixtures import cli, finish, run_python, start_python, write, write_kernel
from .gates import gated_compiler, in_thread, wait_until


@pytest.fixture
def other(tmp_path):
    return write_kernel(tmp_path / "elsewhere", "other", value=8)


@pytest.fixture
def gate(tmp_path, monkeypatch):
    def close():
        monkeypatch.setenv("CXX", gated_compiler(tmp_path))

    def holds(count):
        wait_until(lambda: len(os.listdir(tmp_path / "running")) == count)

    yield SimpleNamespace(close=close, holds=holds, open=(tmp_path / "go").touch)
    (tmp_path / "go").touch()


def test_what_needs_no_build_never_waits_for_one(tiny, other, gate):
    Search(make_request(other, this_machine())).install()
    gate.close()
    building = in_thread(get_kernel, tiny)
    gate.holds(1)
    assert in_thread(get_kernel, other)().value() == 8
    assert in_thread(get_kernel, tiny, device="meta")().value() == "reference"
    gate.open()
    assert building().value() == 7


def test_a_cached_kernel_never_waits_for_a_download(dist, files, other, monkeypatch):
    cli("index", dist)
    Search(make_request(other, this_machine())).install()
    monkeypatch.setenv("HUB_KERNELS_SOURCES", f"{files.url}/simple/")
    asked, go, answer = threading.Event(), threading.Event(), files.answer
    monkeypatch.setattr(files, "answer", lambda *args: (asked.set(), go.wait(), answer(*args))[-1])
    try:
        fetching = in_thread(get_kernel, "tiny")
        wait_until(asked.is_set)
        assert in_thread(get_kernel, other)().value() == 8
    finally:
        go.set()
    assert fetching().value() == 7


def test_threads_cause_one_build_and_one_import(tiny, gate, capfd):
    gate.close()
    results = [in_thread(get_kernel, tiny, version=version) for version in (None, None, 1, "1.0")]
    gate.holds(1)
    gate.open()
    (kernel,) = {result() for result in results}
    assert kernel.value() == 7 and len(loaded()) == 1
    assert capfd.readouterr().err.count("hub-kernels: building tiny") == 1


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Log:
    """All that `print` needs."""

    def __init__(self):
        self.parts = []
        self.write, self.flush, self.getvalue = self.parts.append, lambda: None, lambda: "".join(self.parts)


@pytest.mark.parametrize("stream", [Terminal, Log])
def test_different_kernels_build_at_once(tiny, other, gate, monkeypatch, stream):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", stderr := stream())
    stdout = sys.stdout
    gate.close()
    results = [in_thread(get_kernel, kernel) for kernel in (tiny, other)]
    gate.holds(2)
    assert (sys.stdout, sys.stderr) == (stdout, stderr)
    gate.open()
    assert [result().value() for result in results] == [7, 8]
    shown = stderr.getvalue()
    assert all(f"hub-kernels: building {name} 1.0.0 for cpu\n" in shown for name in ("tiny", "other"))
    assert shown.count("\x1b[?25l") == shown.count("\x1b[?25h") == (stream is Terminal)  # One display hid the cursor.


@pytest.mark.parametrize("takes_tokens", [True, False])
@pytest.mark.parametrize(("jobs", "at_once"), [("1", 1), ("2", 2)])
def test_builds_side_by_side_share_the_jobs(tiny, other, gate, monkeypatch, jobs, at_once, takes_tokens):
    monkeypatch.setenv("MAX_JOBS", jobs)
    monkeypatch.setattr(ninja, "_takes_tokens", lambda path: takes_tokens)
    gate.close()
    done = in_thread(side_by_side, [partial(get_kernel, kernel) for kernel in (tiny, other)])
    gate.holds(at_once)
    gate.open()
    done()
    assert {(kernel.name, kernel.origin) for kernel in loaded()} == {("tiny", "jit"), ("other", "jit")}


def test_a_build_takes_the_spare_jobs_and_no_more(tmp_path, monkeypatch):
    """Each step waits for two others, so fewer than three jobs would hang."""
    monkeypatch.setenv("MAX_JOBS", "3")
    (tmp_path / "steps").mkdir()
    script = "touch steps/$0; until [ $(ls steps | wc -l) -ge 3 ]; do sleep 0.02; done; echo live* >$0; rmdir live$0"
    steps = [ninja.Step(name, ["sh", "-c", f"mkdir live$0; {script}", name], tmp_path / name) for name in "abcdef"]
    in_thread(side_by_side, [partial(ninja.run_steps, steps, tmp_path, tmp_path, "steps")])()
    assert max(len(step.output.read_text().split()) for step in steps) <= 3


def test_a_kernel_may_load_another_as_it_is_imported(tiny, other):
    write(tiny / "torch-ext/tiny/__init__.py", f"import hub_kernels\ninner = hub_kernels.get_kernel({str(other)!r})\n")
    assert in_thread(get_kernel, tiny)().inner.value() == 8


FORK_IN_A_BUILD = """
import os, pathlib, sys, threading, time, hub_kernels
building = threading.Thread(target=hub_kernels.get_kernel, args=[sys.argv[1]])
building.start()
while not os.path.exists("started"):
    time.sleep(0.02)
"""


def test_a_child_forked_in_a_build_loads_kernels(tiny, other, tmp_path):
    code = """
if (child := os.fork()) == 0:
    os.environ["CXX"] = "g++"
    print(hub_kernels.get_kernel(sys.argv[2]).value(), flush=True)
    pathlib.Path("go").touch()
    print(hub_kernels.get_kernel(sys.argv[1]).value(), hub_kernels.loaded()[-1].origin, flush=True)
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
print(hub_kernels.get_kernel(sys.argv[1]).value(), hub_kernels.loaded()[-1].origin)
"""
    assert run_python(FORK_IN_A_BUILD + code, tiny, other, CXX=gated_compiler(tmp_path)) == "8\n7 cache\n7 jit"


def test_a_child_neither_keeps_nor_frees_its_parents_lock(tiny, cache, tmp_path):
    code = """
if os.fork() == 0:
    print("forked", flush=True)
    while not os.path.exists("go"):
        time.sleep(0.02)
    print("outlived", flush=True)
    os._exit(0)
"""
    parent = start_python(FORK_IN_A_BUILD + code + "building.join()", tiny, CXX=gated_compiler(tmp_path))
    try:
        assert parent.stdout.readline() == "forked\n"
        with (cache / "v1/locks/tiny.local.lock").open() as lock:
            with pytest.raises(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            parent.send_signal(signal.SIGKILL)
            parent.wait()
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    finally:
        (tmp_path / "go").touch()
        assert parent.communicate()[0] == "outlived\n"


@pytest.mark.parametrize(("delay", "seen"), [(None, "7"), (0, "forked in the middle of its import")])
def test_a_child_never_gets_half_a_package(tiny, delay, seen):
    start = tiny / "torch-ext/tiny/__init__.py"
    write(start, "import __main__\n__main__.importing.set()\n__main__.go.wait()\n" + start.read_text())
    code = f"""
        import os, sys, threading, time, hub_kernels
        from hub_kernels import locks
        locks._LONGEST_FORK_DELAY_SECONDS = {delay}
        importing, go = threading.Event(), threading.Event()
        threading.Thread(target=hub_kernels.get_kernel, args=[sys.argv[1]]).start()
        importing.wait()
        def release():
            while not locks._forking:
                time.sleep(0.02)
            go.set()
        if {delay} is None:
            threading.Thread(target=release).start()
        if os.fork() == 0:
            try:
                print(hub_kernels.get_kernel(sys.argv[1]).value(), flush=True)
            except hub_kernels.KernelError as error:
                print(error, flush=True)
            os._exit(0)
        go.set()
        os.wait()
    """
    out, _ = finish(start_python(code, tiny, HUB_KERNELS_STRICT="1"))
    assert out == seen if delay is None else seen in out


def test_a_lock_is_reentrant_and_is_freed_by_an_error():
    def enter():
        with locks.thread_lock("name"):
            return "entered"

    with pytest.raises(KeyError), locks.thread_lock("name"):
        assert enter() == "entered" and "name" in locks._owners
        raise KeyError
    assert in_thread(enter)() == "entered" and not locks._owners and not locks._working
