"""`hub-kernels demo`: its options, and how errors are printed."""

import json
import re
from enum import StrEnum
from typing import Annotated, Any

import typer
from rich.console import Console

from ..demo import NEW_TOKENS
from ..demo.report import plain, show
from ..demo.task import Task
from .common import Dtype


class Kernel(StrEnum):
    moe = "moe"
    mra = "mra"


def demo(
    kernel: Annotated[Kernel | None, typer.Argument(help="Chooses the default model. By default moe.")] = None,
    model: Annotated[
        str | None, typer.Option(help="A model that generates text, or MRA or RoBERTa: a Hub id or a folder.")
    ] = None,
    prompt: Annotated[str | None, typer.Option(help="The text to answer; for mra, a text with one <mask>.")] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help=f"The most tokens to generate. By default {NEW_TOKENS}.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default, a GPU if there is one.")] = None,
    dtype: Annotated[Dtype | None, typer.Option(help="By default bfloat16, and float32 for mra.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Run a real model on transformers' own code and on our kernels, and compare the two."""
    log = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    try:
        task, results = _run(kernel, model, prompt, max_new_tokens, device, dtype, log)
    except (ValueError, OSError) as error:
        log.print(plain(f"error: {error}"), style="red")
        raise typer.Exit(1) from None
    if as_json:
        typer.echo(json.dumps(results, indent=2))
    else:
        show(task, results, Console(markup=False, emoji=False, highlight=False))


def _run(
    kernel: Kernel | None,
    name: str | None,
    prompt: str | None,
    new_tokens: int | None,
    device_name: str | None,
    dtype: Dtype | None,
    log: Console,
) -> tuple[Task, dict[str, Any]]:
    if prompt is not None and (not prompt.strip() or re.search("[\ud800-\udfff]", prompt)):
        raise ValueError(f"expected --prompt as non-empty UTF-8 text, got {prompt!r}")
    from ..bench.setting import pick_device
    from ..integrations import transformers_error

    device = pick_device(device_name)
    if error := transformers_error():
        raise ValueError(f"the demo needs transformers: {error}")
    from ..demo.run import run

    return run(kernel and kernel.value, name, prompt, new_tokens, device, dtype and dtype.value, log)
