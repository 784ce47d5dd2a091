"""How `hub-kernels bench` and the GPU benchmarks measure. Times are in milliseconds."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

Call = Callable[[], object]
_WARM_UP_SHARE = 0.2
_MOST_WAITING = 0.1  # the share of the time spent waiting for a core, above which timings mislead


@functools.cache
def _larger_than_caches(device: str = "cuda") -> torch.Tensor:
    return torch.empty(256 * 2**20, dtype=torch.int8, device=device)


def _cold_times(call: Call, count: int) -> list[float]:
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
    for start, end in events:
        _larger_than_caches().zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in events]


def cold_ms(call: Call, timed_ms: float = 100) -> float:
    """The median over `timed_ms` of calls, with L2 overwritten before each: the method of Triton's `do_bench`."""
    call()
    estimate = statistics.median(_cold_times(call, 5)) + 0.1  # overwriting L2 takes about that long
    _cold_times(call, max(1, int(_WARM_UP_SHARE * timed_ms / estimate)))
    return statistics.median(_cold_times(call, max(3, int(timed_ms / estimate))))


def in_turns(calls: Mapping[str, Call], rounds: int = 3, timer: Callable[[Call], float] = cold_ms) -> dict[str, float]:
    """Each call's median time. They take turns, because a card at its power limit changes its clock."""
    times = [{name: timer(call) for name, call in calls.items()} for _ in range(rounds)]
    return {name: statistics.median(one[name] for one in times) for name in calls}


def graph_ms(call: Call) -> float:
    """`cold_ms` of the call in a CUDA graph: the GPU's time without the host's."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return cold_ms(graph.replay)


def wall_ms(call: Call, count: int = 200, device: str = "cuda") -> float:
    """The median time on the host's clock from an idle device with cold caches until the result is ready."""
    synchronize, times = torch.get_device_module(device).synchronize, []
    for _ in range(count):
        _larger_than_caches(device).zero_()
        synchronize()
        start = time.perf_counter()
        call()
        synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def peak_mib(call: Call) -> float:
    """The most memory in use during the call, above what was in use before."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def copy_bytes_per_ms() -> float:
    """The bytes read and written by a copy of 1 GiB."""
    source, target = torch.empty(2, 2**30, dtype=torch.int8, device="cuda")
    return 2 * source.nbytes / cold_ms(lambda: target.copy_(source))


def now(device: torch.device) -> float:
    """The time in seconds, once the device has done all its work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def watch_cores() -> Callable[[], bool]:
    """A function that tells whether other processes have held the cores since this call."""
    start, waited = time.perf_counter(), _seconds_without_a_core()
    return lambda: _seconds_without_a_core() - waited > _MOST_WAITING * (time.perf_counter() - start)


def _seconds_without_a_core() -> float:
    """How long this thread has been ready to run while others ran. Zero where the system doesn't say."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except OSError:
        return 0.0
