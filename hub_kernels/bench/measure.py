"""Checks and times the cases of `hub-kernels bench`. This runs in the worker process."""

import math
import os
from functools import partial

import torch
from torch import Tensor

from ..errors import KernelError
from .cases import CASES, Case, Side, Sides
from .report import BOTH, FORWARD, Report, Result, Timing
from .setting import build_in_use, default_size, hardware_name, pick_device, versions
from .timing import Call, cold_ms, in_turns, wall_ms, watch_cores

_OURS = "ours"
# Of a difference's norm over the norm of stock's result. Both sides round, and neither is the truth.
_TOLERANCES = {torch.bfloat16: 4e-2, torch.float32: 1e-3}
_GPU_TURN_MS, _GPU_SLOW_MS, _DECODE_CALLS = 20, 15, 30
_CPU_PASS_MS, _CPU_ROUNDS = 2000, range(3, 26)


def plan(kernels: list[str], device_name: str | None, size: str | None) -> Report:
    """The report before anything has run."""
    device = pick_device(device_name)
    return Report(
        hardware=hardware_name(device),
        device=str(device),
        size=size or default_size(device),
        versions=versions(),
        results=[Result(case.kernel, case.name) for case in CASES if case.kernel in kernels],
    )


def measure(name: str, device_name: str, size: str) -> Result:
    """Raises only if the process can't go on, as after a fault on the GPU."""
    case, device = next(case for case in CASES if case.name == name), pick_device(device_name)
    result = Result(case.kernel, case.name)
    os.environ["HUB_KERNELS_STRICT"] = "1"
    try:
        _fill(result, case, device, case.large if size == "large" else case.small)
    except torch.OutOfMemoryError:
        result.error = "out of memory; free the device" + ", or pass --size small" * (size == "large")
    except Exception as error:  # Either side may raise anything, and the other cases still run.
        result.error = str(error) or type(error).__name__
    torch.get_device_module(device).synchronize()
    torch.cuda.empty_cache()
    return result


def _fill(result: Result, case: Case, device: torch.device, sizes: tuple[int, ...]) -> None:
    result.build = _native_build(case.kernel, device)
    dtype = case.cpu_dtype if device.type == "cpu" else torch.bfloat16
    torch.manual_seed(0)
    sides = case.make(partial(torch.randn, device=device, dtype=dtype), *sizes)
    result.shape, result.dtype = sides.shape, str(dtype).removeprefix("torch.")
    for leaf in sides.leaves:
        leaf.requires_grad_()
    with torch.no_grad():
        grad_out = None if case.decode else torch.randn_like(sides.ours())

    difference = _difference(sides, grad_out)
    result.difference, result.compared_when = difference if math.isfinite(difference) else None, sides.exact_when
    if not difference <= _TOLERANCES[dtype]:
        result.error = f"expected the two sides to differ by at most {_TOLERANCES[dtype]:g}, got {difference:.2g}"

    was_busy = watch_cores()
    every_side = {_OURS: sides.ours} | sides.stock
    for passes, grad in [(FORWARD, None), (BOTH, grad_out)][: 1 if case.decode else 2]:
        calls: dict[str, Call] = {name: partial(_run, side, sides, grad) for name, side in every_side.items()}
        with torch.set_grad_enabled(grad is not None):
            times = _times(calls, device, case.decode)
        stock = min(sides.stock, key=times.__getitem__)
        result.timings.append(Timing(passes, times[_OURS], times[stock], stock))
    result.busy = was_busy()


def _native_build(kernel: str, device: torch.device) -> str:
    record = build_in_use(kernel, device)
    if record.origin == "reference":
        raise KernelError(f"expected a native build of {kernel}, got its reference; `hub-kernels doctor` says why")
    return f"{record.version} {record.variant}"


def _run(side: Side, sides: Sides, grad_out: Tensor | None) -> tuple[Tensor, ...]:
    out = side()
    return (out,) if grad_out is None else (out, *torch.autograd.grad(out, sides.leaves, grad_out))


def _difference(sides: Sides, grad_out: Tensor | None) -> float:
    """The largest relative difference in the output and the gradients. One NaN makes it NaN."""
    norm = partial(torch.linalg.vector_norm, dtype=torch.float32)
    with torch.set_grad_enabled(grad_out is not None):
        ours = _run(sides.exact or sides.ours, sides, grad_out)
        differences = [
            norm(got.detach() - expected.detach()) / norm(expected.detach())
            for side in sides.stock.values()
            for got, expected in zip(ours, _run(side, sides, grad_out), strict=True)
        ]
    return float(torch.stack(differences).max())


def _times(calls: dict[str, Call], device: torch.device, decode: bool) -> dict[str, float]:
    """A first round warms up, and tells how many more there is time for."""
    once = partial(wall_ms, count=1, device=device.type)
    if device.type == "cpu":
        rounds = int(_CPU_PASS_MS / once(lambda: in_turns(calls, 1, once)))
        return in_turns(calls, min(max(rounds, _CPU_ROUNDS[0]), _CPU_ROUNDS[-1]), once)
    slowest = max(in_turns(calls, 1, partial(once, count=3)).values())
    timer = partial(wall_ms, count=_DECODE_CALLS) if decode else partial(cold_ms, timed_ms=_GPU_TURN_MS)
    return in_turns(calls, 1 if slowest > _GPU_SLOW_MS else 3, timer)
