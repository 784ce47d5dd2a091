"""`hub-kernels demo moe`: a real model, on its stock experts and on ours."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..bench.report import BUSY
from .report import facts, plain, setting

if TYPE_CHECKING:
    import torch

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "Explain in one sentence why the sky is blue."
NEW_TOKENS = 48
_MORE = "For multi-resolution attention, run `hub-kernels demo mra`."


def run(
    name: str, prompt: str, new_tokens: int, device: "torch.device", dtype: "torch.dtype", log: Console
) -> dict[str, Any]:
    from .. import get_kernel
    from . import measure as demo_measure
    from . import model as demo_model

    language_model = demo_model.load_or_make(demo_model.load, demo_model.random_model, name, device, dtype, log)
    model, tokens = language_model.model, language_model.encode(prompt, new_tokens)

    log.print("Loading the moe kernel", style="dim")
    get_kernel("moe", device=device)
    log.print("Generating with stock experts", style="dim")
    stock = demo_measure.generate(model, tokens, new_tokens)
    log.print("Generating with ours", style="dim")
    with demo_measure.our_kernels(model):
        ours = demo_measure.generate(model, tokens, new_tokens)
    log.print("Comparing logits", style="dim")
    agreement = demo_measure.agreement(model, tokens, stock.tokens)

    return setting("moe", None if language_model.tokenizer is None else name, device, dtype) | {
        "stock_implementation": model.config.get_text_config()._experts_implementation,
        "prompt": prompt,
        "prompt_tokens": tokens.numel(),
        "stock": {"text": language_model.decode(stock.tokens), **asdict(stock)},
        "ours": {"text": language_model.decode(ours.tokens), **asdict(ours)},
        "agreement": asdict(agreement),
    }


def show(results: dict[str, Any], console: Console) -> None:
    stock, ours, match = (results[key] for key in ("stock", "ours", "agreement"))
    table = Table(
        Column(style="bold", no_wrap=True),
        Column(Text(f"stock ({results['stock_implementation']})"), ratio=1, overflow="fold"),
        Column("hub-kernels", ratio=1, overflow="fold"),
        expand=True,
        show_lines=True,
    )
    table.add_row("Output", Text(plain(stock["text"])), Text(plain(ours["text"])))
    table.add_row(f"Prefill\n{results['prompt_tokens']} tokens", *_rates(stock["prefill_rate"], ours["prefill_rate"]))
    table.add_row("Decode", *_rates(stock["decode_rate"], ours["decode_rate"]))

    summary = (
        f"Agreement: reading the same text, both pick the same next token at {match['same_top_token']} of "
        f"{match['positions']} positions ({match['same_top_token'] / match['positions']:.0%}). Logits differ by "
        f"{match['mean_logit_difference']:.2g} on average and {match['max_logit_difference']:.2g} at most; "
        f"their standard deviation is {match['logit_std']:.2g}."
    )
    if stock["tokens"] != ours["tokens"]:
        summary += " One different token is enough to send the two texts their own ways."
    if stock["machine_busy"] or ours["machine_busy"]:
        summary += f"\n{BUSY}"
    console.print("", facts(results), "", table, "", summary, "", _MORE, sep="\n")


def _rates(stock: float | None, ours: float | None) -> tuple[Text, Text]:
    cells = [Text("too few tokens" if rate is None else f"{rate:,.1f} tokens/s") for rate in (stock, ours)]
    if stock and ours:
        cells[1].append(f"  {ours / stock:.2f}x", style="bold")
    return cells[0], cells[1]
