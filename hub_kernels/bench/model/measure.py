"""Runs the jobs on a whole model. This runs in the worker process, which keeps one model at a time."""

import gc
import statistics
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ...errors import KernelError
from ...integrations import report
from ...integrations.packed.places import packed_weights
from ...integrations.reporting import NO_KERNEL
from ...loader import loaded
from ..memory import watch_memory
from ..setting import default_size, hardware_name, pick_device, versions
from ..sides import running
from ..timing import now, watch_cores
from .agreement import rounded_otherwise, worst_agreement
from .costs import device_profile, host_profile, steps_allowed
from .jobs import OURS, STOCK, Job, Options, Source
from .loading import bare_config, load
from .results import JobResult, ModelResult, Side
from .work import Work, prepared

_PROFILED_TOKENS = 24  # The profiler takes minutes over the launches of a whole generation.
_SHOWN_FRAMES = 5
_MOST_DRAWS = 6
_models: dict[str, Any] = {}


def describe(source: Source, options: Options) -> ModelResult:
    model = _model(source, options)
    random_weights = bare_config(source) is not None
    setting = hardware_name(model.device), versions()
    return ModelResult(source.name, random_weights, model.num_parameters(), options.dtype, *setting)


def release() -> None:
    """Raises if something still holds the model's weights."""
    weights = [weakref.ref(weight) for model in _models.values() for weight in model.parameters()]
    _models.clear()
    gc.collect()
    torch.cuda.empty_cache()
    if any(weight() is not None for weight in weights):
        raise KernelError("the model is still in memory")


def measure(source: Source, job: Job, options: Options) -> JobResult:
    """Raises only if the process can't go on, as after a fault on the GPU."""
    model, result = _model(source, options), JobResult(job.name)
    with _noting_errors(result, "the job"):
        context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        job = job.sized(options.size or default_size(model.device), context)
        with prepared(model, job) as work:
            _fill(result, work, job, options)
    try:
        now(model.device)
    except RuntimeError as error:
        raise KernelError("\n".join(result.errors) or str(error)) from None
    gc.collect()
    torch.cuda.empty_cache()
    return result


def _model(source: Source, options: Options) -> Any:
    if source.name not in _models:
        _models[source.name] = load(source, pick_device(options.device), getattr(torch, options.dtype))
    return _models[source.name]


def _fill(result: JobResult, work: Work, job: Job, options: Options) -> None:
    jobs = {side: job.making_at_most(options.stock_tokens if side == STOCK else None) for side in options.sides}
    result.shape = f"{job.batch} x {job.length:,} tokens" + f" and {job.new_tokens} new" * job.generates
    shortened = jobs.get(STOCK, job) != job
    if shortened:
        result.shape += f" ({jobs[STOCK].new_tokens} for stock)"

    was_busy = watch_cores()
    _time_in_turns(result, work, jobs, options.rounds)
    result.busy = was_busy()
    both, is_packed = len(result.sides) == 2, bool(packed_weights(work.model))
    if is_packed and STOCK in result.sides:
        result.notes.append("stock's code unpacks a packed weight at each use, so it serves only to check the results")
    if is_packed and job.name == "full":
        result.notes.append("the packed weights get no gradients")
    # Spread over fewer new tokens, a long prompt would make stock look slower than it is.
    if both and not is_packed and not (shortened and job.length > jobs[STOCK].new_tokens):
        result.speedup = result.sides[OURS].rate / result.sides[STOCK].rate
    if both and options.check:
        with _noting_errors(result, "the comparison"):
            _compare(result, work)
    if job.new_tokens > 1 and OURS in result.sides:
        with _noting_errors(result, "counting the bytes"), running(work.model, STOCK):
            result.rate_limit = job.batch * steps_allowed(work.model, partial(work.run, job.making_at_most(2)))
    if options.profile and (side := options.sides[-1]) in result.sides:
        with _noting_errors(result, "the profile"), running(work.model, side):
            _profile(result, work, job.making_at_most(_PROFILED_TOKENS), options.profile)


@dataclass
class _Turns:
    warm_ups: list[float] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    peaks: list[int] = field(default_factory=list)


def _time_in_turns(result: JobResult, work: Work, jobs: dict[str, Job], rounds: int) -> None:
    """Each turn has a warm-up call, since a switch drops whatever was set up. A side that fails is out."""
    model, device = work.model, work.model.device
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    turns = {side: _Turns() for side in jobs}
    for done in range(rounds):
        for side, own in turns.items():
            if len(own.times) < done:
                continue
            with _noting_errors(result, side):
                added_bytes, start = watch_memory(device), now(device)
                with running(model, side):
                    work.run(jobs[side])
                    warm = now(device)
                    work.run(jobs[side])
                    end = now(device)
                    if (added := added_bytes()) is not None:
                        own.peaks.append(weights + added)
                    if side == OURS:
                        result.notes = _not_native(model, replays=jobs[side].generates)
                own.warm_ups.append(1e3 * (warm - start))
                own.times.append(1e3 * (end - warm))
    for side, own in turns.items():
        if own.times:
            tokens = jobs[side].batch * (jobs[side].new_tokens or jobs[side].length)
            peak = max(own.peaks) / 2**30 if own.peaks else None
            result.sides[side] = Side(tokens, statistics.median(own.times), own.times, own.warm_ups[0], peak)


def _compare(result: JobResult, work: Work) -> None:
    """Among few tokens, rounding sends one to another expert only now and then. So one draw may understate it."""
    with running(work.model, OURS):
        ours = work.results()
    with running(work.model, STOCK):
        stock, nudged = work.results(), []
        for seed in range(_MOST_DRAWS):
            with rounded_otherwise(work.model, seed):
                nudged.append(work.results())
            result.agreement, error = worst_agreement(stock, nudged, ours, work.model.dtype)
            if error is None:
                break
    result.errors += [error] if error else []


def _profile(result: JobResult, work: Work, job: Job, top: int) -> None:
    call = partial(work.run, job)
    call()
    result.profiles.append(device_profile(call, work.model.device, top))
    result.profiles.append(host_profile(call, top))
    for profile in result.profiles:
        profile.title += f", for {job.new_tokens} new tokens" * job.generates


def _not_native(model: Any, *, replays: bool) -> list[str]:
    rows = [row for row in report(model) if replays or not row.layer.endswith(".generate")]
    passed_over = (row for row in rows if row.reason not in ("", NO_KERNEL))
    notes = [f"{row.count} x {row.layer} ran stock code: {row.reason}" for row in passed_over]
    if not any(row.kernel for row in rows):
        notes.append("`enable()` switched no layer of this model")
    for kernel in loaded():
        if kernel.origin == "reference":
            notes.append(f"{kernel.name} ran in plain PyTorch; `hub-kernels doctor` says why")
        notes += [f"{op} has run in plain PyTorch: {reason}" for op, reason in kernel.fallbacks]
    return notes


@contextmanager
def _noting_errors(result: JobResult, what: str) -> Iterator[None]:
    """Only the text is kept, since an exception's frames hold their tensors."""
    try:
        yield
    except KernelError as error:
        result.errors.append(f"{what}: {error}")
    except Exception as error:  # Either side may raise anything, and the other jobs still run.
        frames = "".join(traceback.format_tb(error.__traceback__)[-_SHOWN_FRAMES:])
        lines = [line for line in frames.splitlines() if line.strip(" ^~")]
        result.errors.append("\n".join([f"{what}: {type(error).__name__}: {error!s:.600}", *lines]))
