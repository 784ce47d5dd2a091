"""`hub-kernels demo`: a real model, on its stock experts and on ours."""

import json
import re
from dataclasses import asdict
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

if TYPE_CHECKING:
    import torch

_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
_PROMPT = "Explain in one sentence why the sky is blue."
_ORIGINS = {
    "installed": "from an installed wheel",
    "cache": "built or fetched earlier",
    "download": "fetched just now",
    "jit": "compiled just now",
    "reference": "plain PyTorch, no native code: `hub-kernels doctor` says why",
}


class Dtype(StrEnum):
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


def demo(
    model: Annotated[str, typer.Option(help="A mixture-of-experts model: a Hub id or a folder.")] = _MODEL,
    prompt: Annotated[str, typer.Option(help="The text to answer.")] = _PROMPT,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to generate.")] = 48,
    device: Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default, a GPU if there is one.")] = None,
    dtype: Annotated[Dtype, typer.Option(help="The dtype to run the model in.")] = Dtype.bfloat16,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Generate text with a real MoE model, and compare transformers' default experts with ours."""
    log = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    try:
        results = _run(model, prompt, max_new_tokens, device, dtype, log)
    except (ValueError, OSError) as error:
        log.print(_plain(f"error: {error}"), style="red")
        raise typer.Exit(1) from None
    if as_json:
        typer.echo(json.dumps(results, indent=2))
    else:
        _show(results, Console(markup=False, emoji=False, highlight=False))


def _run(name: str, prompt: str, new_tokens: int, device_name: str | None, dtype: str, log: Console) -> dict[str, Any]:
    if not prompt.strip() or re.search("[\ud800-\udfff]", prompt):
        raise ValueError(f"expected --prompt as non-empty UTF-8 text, got {prompt!r}")
    import torch

    device = _device(device_name, dtype)
    try:
        import transformers
    except ImportError as error:
        raise ValueError(f"the demo needs transformers ({error}); run `pip install transformers`") from None

    from .. import get_kernel, loaded
    from . import demo_measure, demo_model

    transformers.logging.set_verbosity_error()
    log.print(_plain(f"Loading {name}"), style="dim")
    try:
        language_model = demo_model.load(name, device, getattr(torch, dtype))
    except demo_model.HubUnreachable as reason:
        log.print(_plain(f"{name} is not cached, and {reason}. Using a random-weight model."), style="yellow")
        language_model = demo_model.random_model(device, getattr(torch, dtype))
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

    kernel = [record for record in loaded() if record.name == "moe"][-1]
    random_weights = language_model.tokenizer is None
    return {
        "model": None if random_weights else name,
        "random_weights": random_weights,
        "device": str(device),
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else _cpu_name(),
        "dtype": str(dtype),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "kernel": asdict(kernel) | {"path": str(kernel.path)},
        "stock_implementation": model.config.get_text_config()._experts_implementation,
        "prompt": prompt,
        "prompt_tokens": tokens.numel(),
        "stock": {"text": language_model.decode(stock.tokens), **asdict(stock)},
        "ours": {"text": language_model.decode(ours.tokens), **asdict(ours)},
        "agreement": asdict(agreement),
    }


def _device(name: str | None, dtype: str) -> "torch.device":
    import torch

    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    choices = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    if name is not None and name not in choices:
        raise ValueError(f"expected --device among this machine's {', '.join(choices)}, got {name!r}")
    device = torch.device(name or ("cuda" if gpus else "cpu"))
    other = Dtype.float16 if device.type == "cuda" else Dtype.float32
    if dtype not in (Dtype.bfloat16, other):
        raise ValueError(f"expected --dtype bfloat16 or {other}, which the {device.type} kernels take, got {dtype}")
    return device


def _cpu_name() -> str:
    import torch

    threads = torch.get_num_threads()
    return f"{torch.backends.cpu.get_cpu_capability()} CPU, {threads} thread{'s' * (threads > 1)}"


def _plain(text: str) -> str:
    """Text from a user or a model, with the characters that a terminal would obey spelled out."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def _show(results: dict[str, Any], console: Console) -> None:
    kernel, stock, ours, match = (results[key] for key in ("kernel", "stock", "ours", "agreement"))
    origin = f"{kernel['origin']} ({_ORIGINS[kernel['origin']]})"
    origin += "".join(f"\nbut {op} ran in plain PyTorch: {reason}" for op, reason in kernel["fallbacks"])
    facts = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for label, value in (
        ("Model", results["model"] or "random weights, so the output is token ids, not text"),
        ("Device", f"{results['hardware']}, {results['dtype']}"),
        ("Kernel", f"{kernel['name']} {kernel['version']}, {kernel['variant']}"),
        ("Origin", origin),
        ("Prompt", results["prompt"]),
    ):
        facts.add_row(label, Text(_plain(value)))

    table = Table(
        Column(style="bold", no_wrap=True),
        Column(Text(f"stock ({results['stock_implementation']})"), ratio=1, overflow="fold"),
        Column("hub-kernels", ratio=1, overflow="fold"),
        expand=True,
        show_lines=True,
    )
    table.add_row("Output", Text(_plain(stock["text"])), Text(_plain(ours["text"])))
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
        summary += "\nOther processes held the cores, so the rates are unreliable: run again on an idle machine."
    console.print("", facts, "", table, "", summary, sep="\n")


def _rates(stock: float | None, ours: float | None) -> tuple[Text, Text]:
    cells = [Text("too few tokens" if rate is None else f"{rate:,.1f} tokens/s") for rate in (stock, ours)]
    if stock and ours:
        cells[1].append(f"  {ours / stock:.2f}x", style="bold")
    return cells[0], cells[1]
