"""Where a call's time goes, on the device and in Python, and how fast the weights' bytes allow generation to be."""

import cProfile
import functools
import math
import re
import timeit
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity

from ..timing import Call, copy_bytes_per_ms
from .results import Cost, Profile

# A kernel is of the first kind that its name matches.
_KINDS = {
    "ours": r"\bhk::|\b_?(moe|mra|ssm|gemm|rowwise|attention|delta)_\w+::",
    "attention": r"attention|flash|fmha|sdpa",
    "products": r"gem[mv]|nvjet|cutlass|xmma|::(add|b|badd|_grouped_)?b?mm",
    "softmax and loss": r"softmax|nll",
    "elementwise and copies": r"elementwise|memcpy|memset|copy|catarray",
    "reductions": r"reduce",
    "others": "",
}


def device_profile(call: Call, device: torch.device, top: int) -> Profile:
    """On a GPU the calls are launches, and on a CPU torch's ops."""
    on_gpu = device.type == "cuda"
    with torch.profiler.profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        call()
        torch.get_device_module(device).synchronize()
    if on_gpu:
        launches = (event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA)
        costs = without_overlap([(event.time_range.end, event.time_range.start, event.key) for event in launches])
    else:
        ops = (event for event in profiler.key_averages() if event.self_cpu_time_total)
        costs = [Cost(event.key, event.count, event.self_cpu_time_total / 1e3) for event in ops]
    kinds: dict[str, float] = defaultdict(float)
    for cost in costs:
        kinds[next(kind for kind, pattern in _KINDS.items() if re.search(pattern, cost.name, re.IGNORECASE))] += cost.ms
    return _summary(
        "GPU" if on_gpu else "torch's ops", costs, dict(sorted(kinds.items(), key=lambda kind: -kind[1])), top
    )


def without_overlap(launches: list[tuple[float, float, str]]) -> list[Cost]:
    """Each has its end and its start in microseconds. Ours start early, and wait until the one before has ended."""
    times, previous_end = defaultdict(list), -math.inf
    for end, start, name in sorted(launches):
        times[name].append(end - max(start, previous_end))
        previous_end = end
    return [Cost(name, len(own), sum(own) / 1e3) for name, own in times.items()]


def host_profile(call: Call, top: int) -> Profile:
    """Each function's own time. Profiling slows Python down, and a wait for the GPU counts where it happens."""
    # A GPU's backward pass would otherwise run in a thread of its own.
    with torch.autograd.set_multithreading_enabled(False), cProfile.Profile() as profiler:
        call()
    costs = [Cost(_name(entry.code), entry.callcount, 1e3 * entry.inlinetime) for entry in profiler.getstats()]
    return _summary("Python, profiled", costs, {}, top)


def _name(code: Any) -> str:
    return code if isinstance(code, str) else f"{code.co_qualname} in {'/'.join(Path(code.co_filename).parts[-2:])}"


def _summary(title: str, costs: list[Cost], kinds: dict[str, float], top: int) -> Profile:
    costs = sorted(costs, key=lambda cost: -cost.ms)
    return Profile(title, sum(cost.ms for cost in costs), sum(cost.count for cost in costs), kinds, costs[:top])


def steps_allowed(model: Any, generate: Call) -> float:
    """The steps a second at which the memory could give the weights that the call's last step used."""
    idle: dict[nn.Module, float] = {}

    def note_idle_experts(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        weights = list(module.parameters())  # An idle expert's biases and low-rank factors are idle too.
        count = next((len(weight) for weight in weights if weight.dim() == 3), 0)
        for ids in (*args, *kwargs.values()):
            if count and isinstance(ids, Tensor) and ids.dtype == torch.int64:
                idle[module] = sum(weight.nbytes for weight in weights) * (1 - len(ids.unique()) / count)

    with ExitStack() as hooks:
        for path, module in model.named_modules():
            if path.endswith(".experts"):
                hooks.enter_context(module.register_forward_pre_hook(note_idle_experts, with_kwargs=True))
        generate()
    table = model.get_input_embeddings().weight
    looked_up = 0 if table is model.get_output_embeddings().weight else table.nbytes
    read = sum(weight.nbytes for weight in model.parameters()) - looked_up - sum(idle.values())
    return _bytes_per_second(model.device.type) / read


@functools.cache
def _bytes_per_second(device: str) -> float:
    """That of a copy on a GPU, and of `torch.sum` on a CPU."""
    if device == "cuda":
        return 1e3 * copy_bytes_per_ms()
    numbers = torch.ones(2**27)
    return numbers.nbytes / min(timeit.repeat(numbers.sum, number=1, repeat=5))
