"""Picks the task that fits a model, and has the sides take turns at it."""

from dataclasses import asdict
from typing import Any

import torch
import transformers
from rich.console import Console

from ..bench.model.jobs import OURS
from ..bench.setting import build_in_use, hardware_name
from ..bench.timing import watch_cores
from ..integrations import report
from . import MODELS, NEW_TOKENS, mra_model
from . import model as language_model
from .cloze import FillMasks
from .generation import Generate
from .mra_text import MASK
from .mra_text import PROMPT as MASKED_PROMPT
from .task import Task

_PROMPT = "Explain in one sentence why the sky is blue."
_TURNS = 3


def run(
    kernel: str | None,
    name: str | None,
    prompt: str | None,
    new_tokens: int | None,
    device: torch.device,
    dtype: str | None,
    log: Console,
) -> tuple[Task, dict[str, Any]]:
    """A kernel's name chooses the default model, and any other model must have layers for that kernel."""
    transformers.logging.set_verbosity_error()
    if name is None:
        kernel = kernel or "moe"
        name = MODELS[kernel]
    elif kernel is None and language_model.has_mra_weights(name):
        kernel = "mra"
    task: Task
    if kernel == "mra":
        prompt, dtype = prompt or MASKED_PROMPT, dtype or "float32"
        if new_tokens is not None:
            raise ValueError("the mra demo fills in masks and generates nothing; leave out --max-new-tokens")
        if prompt.count(MASK) != 1:
            raise ValueError(f"expected one {MASK} in --prompt, got {prompt.count(MASK)}; put it in place of one word")
        loaders = mra_model.load, mra_model.random_model
        task = FillMasks(language_model.load_or_make(*loaders, name, device, getattr(torch, dtype), log), prompt)
    else:
        prompt, dtype = prompt or _PROMPT, dtype or "bfloat16"
        other = "float16" if device.type == "cuda" else "float32"
        if dtype not in ("bfloat16", other):
            raise ValueError(f"expected --dtype bfloat16 or {other}, which the {device.type} kernels take, got {dtype}")
        real = language_model.load_moe if kernel == "moe" else language_model.load
        found = language_model.load_or_make(real, language_model.random_model, name, device, getattr(torch, dtype), log)
        task = Generate(found, prompt, new_tokens or NEW_TOKENS)

    setting = {
        "model": None if task.has_random_weights else name,
        "random_weights": task.has_random_weights,
        "device": str(device),
        "hardware": hardware_name(device),
        "dtype": dtype,
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "prompt": prompt,
    }
    return task, setting | _compare(task, kernel, device, log)


def _compare(task: Task, kernel: str | None, device: torch.device, log: Console) -> dict[str, Any]:
    """The sides take turns, so that a busy moment spoils at most one of the times behind each median."""
    trials = {}
    for side, switched in task.sides.items():
        log.print(f"Running {side.replace('_', ' ')}", style="dim")
        with switched():
            trials[side] = task.trial(side)
            if side == OURS:
                layers = report(task.model)

    times: dict[str, list[Any]] = {side: [] for side in task.sides}
    was_busy = watch_cores()
    for turn in range(_TURNS):
        log.print(f"Timing, turn {turn + 1} of {_TURNS}", style="dim")
        for side, switched in task.sides.items():
            with switched():
                times[side].append(task.time(side))

    used = set(filter(None, [kernel, *(row.kernel for row in layers)]))
    names = sorted(used, key=lambda name: (name not in MODELS, name))
    builds = [asdict(build) | {"path": str(build.path)} for build in (build_in_use(one, device) for one in names)]
    return {
        "machine_busy": was_busy(),
        "kernel": builds[0] if builds else None,
        "other_kernels": builds[1:],
        "layers": [row._asdict() for row in layers],
    } | task.results(trials, times)
