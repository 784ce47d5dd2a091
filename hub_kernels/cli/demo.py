"""`hub-kernels demo`: checks the options, and picks the demo."""

import json
import re
from enum import StrEnum
from typing import Annotated, Any

import typer
from rich.console import Console

from ..demo import moe as demo_moe
from ..demo import mra as demo_mra
from ..demo import mra_text as demo_mra_text
from ..demo.report import plain
from .common import Dtype


class Kernel(StrEnum):
    moe = "moe"
    mra = "mra"


def demo(
    kernel: Annotated[Kernel | None, typer.Argument(help="By default the one that fits --model, or moe.")] = None,
    model: Annotated[str | None, typer.Option(help="An MoE, MRA or RoBERTa model: a Hub id or a folder.")] = None,
    prompt: Annotated[str | None, typer.Option(help="The text to answer; for mra, a text with one <mask>.")] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help=f"For moe: the most tokens to generate. By default {demo_moe.NEW_TOKENS}.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default, a GPU if there is one.")] = None,
    dtype: Annotated[Dtype | None, typer.Option(help="By default bfloat16 for moe, and float32 for mra.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Run a real model on transformers' own code and on our kernel, and compare the two."""
    log = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    try:
        results = _run(kernel, model, prompt, max_new_tokens, device, dtype, log)
    except (ValueError, OSError) as error:
        log.print(plain(f"error: {error}"), style="red")
        raise typer.Exit(1) from None
    if as_json:
        typer.echo(json.dumps(results, indent=2))
    else:
        show = demo_mra.show if results["kernel"]["name"] == Kernel.mra else demo_moe.show
        show(results, Console(markup=False, emoji=False, highlight=False))


def _run(
    kernel: Kernel | None,
    name: str | None,
    prompt: str | None,
    new_tokens: int | None,
    device_name: str | None,
    dtype: Dtype | None,
    log: Console,
) -> dict[str, Any]:
    if prompt is not None and (not prompt.strip() or re.search("[\ud800-\udfff]", prompt)):
        raise ValueError(f"expected --prompt as non-empty UTF-8 text, got {prompt!r}")
    import torch

    from ..bench.setting import pick_device

    device = pick_device(device_name)
    try:
        import transformers
    except ImportError as error:
        raise ValueError(f"the demo needs transformers ({error}); run `pip install transformers`") from None

    from ..demo import model as demo_model

    transformers.logging.set_verbosity_error()
    if kernel is None and name is not None and demo_model.has_mra_weights(name):
        kernel = Kernel.mra
    if kernel == Kernel.mra:
        if new_tokens is not None:
            raise ValueError("the mra demo fills in masks and generates nothing; leave out --max-new-tokens")
        name = demo_mra.MODEL if name is None else name
        return demo_mra.run(name, prompt or demo_mra_text.PROMPT, device, getattr(torch, dtype or Dtype.float32), log)

    other = Dtype.float16 if device.type == "cuda" else Dtype.float32
    if dtype not in (None, Dtype.bfloat16, other):
        raise ValueError(f"expected --dtype bfloat16 or {other}, which the {device.type} kernels take, got {dtype}")
    name, new_tokens = demo_moe.MODEL if name is None else name, new_tokens or demo_moe.NEW_TOKENS
    return demo_moe.run(
        name, prompt or demo_moe.PROMPT, new_tokens, device, getattr(torch, dtype or Dtype.bfloat16), log
    )
