"""The most memory that a piece of work adds, on a GPU or a CPU."""

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path

import torch

_PROCESS = Path("/proc/self")


def watch_memory(device: torch.device) -> Callable[[], int | None]:
    """A function that tells the most bytes in use since this call, above those in use now.

    A GPU counts torch's allocations, and a CPU the process's resident pages. It is None where the system doesn't say.
    """
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        allocated = torch.cuda.memory_allocated(device)
        return lambda: torch.cuda.max_memory_allocated(device) - allocated
    try:
        ctypes.CDLL(None).malloc_trim(0)  # Freed pages that stay resident would be used again unseen.
        (_PROCESS / "clear_refs").write_text("5")  # resets the high-water mark
    except (AttributeError, OSError):
        return lambda: None
    resident = _status_bytes("VmRSS")
    return lambda: _status_bytes("VmHWM") - resident


def _status_bytes(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+) kB", (_PROCESS / "status").read_text())[0])
