"""Crowds, kills, damage and disks that cannot be written."""

import errno
import json
import os
import shutil
import signal

import filelock
import pytest

from hub_kernels import FallbackWarning, KernelError, explain, get_kernel, loaded
from hub_kernels.loader.request import make_request
from hub_kernels.loader.search import Search
from hub_kernels.machine import this_machine

from .fixtures import cli_json, finish, python_wheel, replace_in, run_python, run_ranks, snapshot, start_python, write
from .gates import gated_compiler, wait_until

LOAD = """
import sys, hub_kernels
print(hub_kernels.get_kernel(sys.argv[1]).value(), hub_kernels.loaded()[0].origin)
"""


def test_eight_processes_cause_one_build(tiny):
    # Each rank that has to wait says so at once, as on a busy machine.
    lines, log = run_ranks(8, f"import hub_kernels.locks as locks; locks._QUIET_SECONDS = 0\n{LOAD}", tiny)
    assert lines == ["7 cache"] * 7 + ["7 jit"]
    assert log.count("hub-kernels: building tiny") == 1


@pytest.mark.parametrize("flock", ["lambda *args: None", "lambda *args: os.close(-1)"], ids=["does nothing", "raises"])
def test_builders_race_safely_where_locks_do_not_work(tiny, cache, flock):
    lines, _ = run_ranks(4, f"import fcntl; fcntl.flock = {flock}\n{LOAD}", tiny)
    assert [line.split()[0] for line in lines] == ["7"] * 4
    assert len(list(cache.glob("v1/kernels/*/*"))) == 1 and not list(cache.glob("v1/tmp/*"))


def test_ranks_that_wait_on_a_failing_build_see_the_compilers_error(tiny):
    write(tiny / "value.cpp", "int value() { return undeclared_name; }\n")
    lines, _ = run_ranks(2, LOAD + "print('undeclared_name' in hub_kernels.explain(sys.argv[1]))", tiny)
    assert lines == ["True"] * 2 + ["reference reference"] * 2


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_builder_needs_no_clean_up(tiny, tmp_path, how):
    builder = start_python(LOAD, tiny, CXX=gated_compiler(tmp_path))
    try:
        wait_until((tmp_path / "started").exists)
        builder.send_signal(how)
        builder.wait()
        os.kill(int((tmp_path / "started").read_text()), 0)  # Its compiler lives on.
        assert get_kernel(tiny).value() == 7
    finally:
        write(tmp_path / "go", "")
        builder.communicate()


def test_waiting_on_a_live_builder_is_announced(tiny, cache):
    (cache / "v1/locks").mkdir(parents=True)
    with filelock.FileLock(cache / "v1/locks/tiny.local.lock"):
        waiter = start_python(LOAD, tiny)
        assert "waiting for another process" in waiter.stderr.readline()
    assert finish(waiter)[0] == "7 jit"


@pytest.mark.parametrize(
    ("pattern", "kept"), [("*/*.so", 0), ("*/*.so", 0.5), ("*/metadata.json", 0.5), ("entry.json", 0)]
)
def test_a_damaged_entry_is_noticed_and_replaced(tiny, cache, pattern, kept):
    Search(make_request(tiny, this_machine())).install()
    (file,) = cache.glob(f"v1/kernels/*/*/{pattern}")
    os.truncate(file, int(file.stat().st_size * kept))
    assert get_kernel(tiny).value() == 7 and loaded()[0].origin == "jit"
    assert Search(make_request(tiny, this_machine())).install().origin == "cache"


def test_two_torch_versions_share_a_cache(tmp_path, monkeypatch):
    here = this_machine()
    for minor in (12, 13):
        python_wheel(tmp_path / "dist", f"torch2{minor}-cxx11-cpu-{here.cpu}-linux")
    monkeypatch.setenv("HUB_KERNELS_SOURCES", str(tmp_path / "dist"))
    found = [Search(make_request("tiny", here._replace(torch=(2, minor)))).install() for minor in (12, 13, 12, 13)]
    assert [(one.build.variant.torch[1], one.origin) for one in found] == [
        *((12, "download"), (13, "download")),
        *((12, "cache"), (13, "cache")),
    ]


def test_a_warm_load_needs_no_tool_and_writes_nothing(tiny, cache):
    get_kernel(tiny)
    before = snapshot(cache), snapshot(tiny)
    code = """
        import os, sys, torch
        acts, before = [], set(sys.modules)
        def watch(event, args):
            writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR) and "__pycache__" not in str(args[0])
            if writes or event in ("subprocess.Popen", "socket.connect", "fcntl.flock"):
                acts.append((event, args[0]))
        sys.addaudithook(watch)
        import hub_kernels
        value = hub_kernels.get_kernel(sys.argv[1]).value()
        added = {name.partition(".")[0] for name in set(sys.modules) - before} - set(sys.stdlib_module_names)
        print(value, acts, [name for name in added if "tiny" not in name], "torch._dynamo" in sys.modules)
    """
    assert run_python(code, tiny, PATH="", CXX="/absent") == "7 [] ['hub_kernels'] False"
    assert (snapshot(cache), snapshot(tiny)) == before


def test_a_miss_in_an_unwritable_cache_names_the_setting(shipped, tmp_path, monkeypatch):
    # Permissions do not stop root, but a file in the folder's place stops everyone.
    monkeypatch.setenv("HUB_KERNELS_CACHE", str(write(tmp_path / "file", "") / "cache"))
    with pytest.warns(FallbackWarning, match="cannot write to the cache.*Set HUB_KERNELS_CACHE"):
        assert get_kernel("tiny").value() == "reference"


def test_a_full_disk_leaves_the_cache_usable(dist, cache, restart, monkeypatch):
    def fill_up(source, target):
        target.write(source.read(10))
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setenv("HUB_KERNELS_SOURCES", str(dist))
    with monkeypatch.context() as patch, pytest.raises(KernelError, match=r"No space left.*HUB_KERNELS_CACHE"):
        patch.setattr(shutil, "copyfileobj", fill_up)
        get_kernel("tiny")
    assert not list(cache.glob("v1/kernels/*/*")) and not list(cache.glob("v1/tmp/*"))
    restart()
    assert get_kernel("tiny").value() == 7


def test_a_cache_can_be_moved(tiny, cache, tmp_path, monkeypatch):
    Search(make_request(tiny, this_machine())).install()
    monkeypatch.setenv("HUB_KERNELS_CACHE", str(cache.rename(tmp_path / "moved")))
    assert get_kernel(tiny).value() == 7 and "took cache" in explain(tiny)


def test_pruning(tiny, cache, restart):
    for value in ("8", "9"):
        replace_in(tiny.parent / "common/value.h", str(int(value) - 1), value)
        restart()
        get_kernel(tiny)
    write(cache / "v1/kernels/tiny.local/damaged/entry.json", "{")
    os.utime(write(cache / "v1/tmp/abandoned/x.o", "x").parent, (0, 0))
    write(cache / "v1/tmp/live/x.o", "x")
    report = cli_json("cache")
    assert [(row["name"], row["entries"]) for row in report["contents"]] == [
        ("tiny.local", 3),
        ("(object files)", 2),
        ("(unfinished)", 2),
    ]
    assert report["bytes"] == sum(file.stat().st_size for file in cache.rglob("*") if file.is_file())

    pruned = cli_json("cache", "--prune")
    assert [(row["name"], row["entries"]) for row in pruned["contents"]] == [("tiny.local", 1), ("(unfinished)", 1)]
    assert pruned["freed"] == report["bytes"] - pruned["bytes"] > 0
    restart()
    assert get_kernel(tiny).value() == 9 and loaded()[0].origin == "cache"
    assert [row["name"] for row in cli_json("cache", "--older-than", 0)["contents"]] == ["(unfinished)"]


def test_pruning_keeps_what_a_later_release_wrote(cache):
    entry = write(cache / "v1/kernels/tiny/later/entry.json", json.dumps({"format": 1, "kind": "build"}))
    later = write(cache / "v2/kernels/tiny/entry/entry.json", json.dumps({"format": 2}))
    cli_json("cache", "--prune")
    assert later.exists() and not entry.exists()
