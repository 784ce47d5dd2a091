"""How a test's ranks start and end. A gloo thread that is still there when Python exits can abort the process."""

import contextlib
import gc
import time
from pathlib import Path

import torch.distributed as dist

from .harness import HUNG_SECONDS, run_python


def run_ranks(count, module, folder, **variables):
    """Runs a module under `torchrun`, on loopback."""
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={count}"]
    run_python(*launch, "-m", module, folder, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", **variables)


def gloo_threads():
    names = []
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # It has just ended.
            names.append((thread / "comm").read_text().strip())
    return [name for name in names if "gloo" in name]


def lasting_gloo_threads():
    """Linux may list a thread for a moment after it was joined."""
    deadline = time.monotonic() + HUNG_SECONDS
    while gloo_threads() and time.monotonic() < deadline:
        time.sleep(0.01)
    return gloo_threads()


def leave_group():
    """Nothing may refer to the group any more."""
    assert gloo_threads()
    dist.barrier()
    gc.collect()
    dist.destroy_process_group()
    assert not lasting_gloo_threads()
