"""CUDA graphs, through the driver.

`torch.cuda.CUDAGraph` takes hold of the default generator while it captures, so a thread that samples meanwhile fails.
These graphs leave it alone, and work that draws random numbers can't be captured.
"""

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_void_p
from functools import cache
from typing import Any, Generic, TypeVar

import torch
import torch.nn.functional as F

_T = TypeVar("_T")
_NON_BLOCKING, _RELAXED = 1, 2  # a flag of streams, and the mode of capture that forbids other threads nothing


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int) -> None:
    if status != 0:
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA error {status}: {(text.value or b'unknown').decode()}")


@contextmanager
def _allocating_from(pool: Any, device: int) -> Iterator[None]:
    """`torch.cuda.MemPool` would end the process if it were collected during another capture."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(device, pool)


class _Lane:
    """A stream that serves one graph at a time. Torch keeps cuBLAS's workspace with a stream, so lanes are reused."""

    def __init__(self, device: int) -> None:
        self.device, self.handle, self._pool = device, c_void_p(), torch.cuda.graph_pool_handle()
        _check(_driver().cuStreamCreate(byref(self.handle), _NON_BLOCKING))
        self.stream = torch.cuda.ExternalStream(self.handle.value, device)

    def reserve_workspace(self) -> None:
        """In the lane's own pool, where it stays ours even if `torch.compile` clears all workspaces."""
        with _allocating_from(self._pool, self.device):
            x = torch.zeros(16, 16, dtype=torch.float16, device=self.device)
            F.linear(x @ x, x, x[0])


_idle: defaultdict[int, list[_Lane]] = defaultdict(list)


def _destroy(executable: c_void_p, pool: Any, lane: _Lane) -> None:
    if executable:
        _driver().cuGraphExecDestroy(executable)
    torch._C._cuda_releasePool(lane.device, pool)
    _idle[lane.device].append(lane)


def obstacle_to_graphs(device: torch.device) -> str:
    if device.type != "cuda" or torch.version.hip:
        return "only a CPU or an NVIDIA GPU replays its steps"
    return "" if torch.cuda.get_allocator_backend() == "native" else "torch's allocator is not its usual one"


class Graph(Generic[_T]):
    """What `work()` gives the GPU to do. It must have run before, so that it has nothing left to load.

    Attributes:
        result: that of `work`, whose tensors each launch writes again.
    """

    def __init__(self, work: Callable[[], _T], device: torch.device) -> None:
        driver, pool, graph = _driver(), torch.cuda.graph_pool_handle(), c_void_p()
        self._executable, self._device = c_void_p(), device
        with torch.cuda.device(device):
            try:
                self._lane = lane = _idle[device.index].pop()
            except IndexError:
                self._lane = lane = _Lane(device.index)
            with torch.cuda.stream(lane.stream):
                lane.reserve_workspace()
                with _allocating_from(pool, lane.device):
                    weakref.finalize(self, _destroy, self._executable, pool, lane).atexit = False
                    _check(driver.cuStreamBeginCapture_v2(lane.handle, _RELAXED))
                    try:
                        try:
                            self.result = work()
                        finally:
                            status = driver.cuStreamEndCapture(lane.handle, byref(graph))
                        _check(status)
                        _check(driver.cuGraphInstantiateWithFlags(byref(self._executable), graph, ctypes.c_ulonglong()))
                    finally:
                        if graph:
                            driver.cuGraphDestroy(graph)

    def launch(self) -> None:
        """After all that the current stream has been given, and beside what it is given until `join`."""
        self._lane.stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.device(self._device):
            _check(_driver().cuGraphLaunch(self._executable, self._lane.handle))

    def release(self) -> None:
        """When a caller is done with it. The next may use another stream, which `resume` makes wait for this one."""
        self._lane.stream.wait_stream(torch.cuda.current_stream(self._device))

    def resume(self, weights: Iterable[torch.Tensor]) -> None:
        """The weights must lie where they lay."""
        self.join()

    def join(self) -> None:
        torch.cuda.current_stream(self._device).wait_stream(self._lane.stream)
