"""A run has one cache of its own, unless the caller names one: `moe` is built once, and no real cache is touched."""

import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

from hub_kernels import loader

ROOT = Path(__file__).parent.parent


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu_only: about the CPU build alone")
    config.addinivalue_line("markers", "slow: takes huge tensors or another process")
    if not os.environ.get("HUB_KERNELS_CACHE"):
        cache = os.environ["HUB_KERNELS_CACHE"] = tempfile.mkdtemp(prefix="hub-kernels-tests-")
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
    os.environ["HUB_KERNELS_CACHE"] = os.path.abspath(os.environ["HUB_KERNELS_CACHE"])
    # Empty values keep out the sources and the lock file of any project around the checkout.
    sources = filter(None, os.environ.get("HUB_KERNELS_SOURCES", "").split(","))
    os.environ["HUB_KERNELS_SOURCES"] = ",".join(one if "://" in one else os.path.abspath(one) for one in sources)
    os.environ["HUB_KERNELS_LOCK"] = ""
    # Child processes find the package even where it is not installed.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    # The test processes share the cores. A thread that spins while it waits would take them from the others.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Each child process would otherwise take a page fault for every 4 KiB of its heap.
    os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


def pytest_collection_finish():
    """The libraries and the collected tests last to the end, so the garbage collector need not search them again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _forget_fallbacks():
    """A process records every fallback and warns of it once. No test should see those of another."""
    for fallbacks in loader._fallbacks.values():
        fallbacks.seen.clear()


@pytest.fixture(autouse=True)
def _share_the_gpu():
    """After a test of huge tensors, torch would keep their memory from the other test processes."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        gc.collect()
        torch.cuda.empty_cache()
