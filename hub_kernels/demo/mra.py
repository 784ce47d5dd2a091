"""`hub-kernels demo mra`: one set of weights, on stock MRA, on ours and on exact attention."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..bench.report import BUSY
from .mra_text import MASK
from .report import facts, plain, setting

if TYPE_CHECKING:
    import torch

MODEL = "FacebookAI/roberta-base"
_LABELS = {
    "stock": "stock MRA",
    "stock_on_our_ops": "stock MRA on our five ops",
    "ours": "hub-kernels",
    "exact": "exact (RoBERTa)",
}


def run(name: str, prompt: str, device: "torch.device", dtype: "torch.dtype", log: Console) -> dict[str, Any]:
    if prompt.count(MASK) != 1:
        raise ValueError(f"expected one {MASK} in --prompt, got {prompt.count(MASK)}; put it in place of one word")
    from .. import get_kernel
    from . import measure as demo_measure
    from . import model as demo_model
    from . import mra_measure as demo_mra_measure
    from . import mra_model as demo_mra_model

    twins = demo_model.load_or_make(demo_mra_model.load, demo_mra_model.random_model, name, device, dtype, log)
    cloze = twins.cloze(prompt)

    log.print("Loading the mra kernel", style="dim")
    get_kernel("mra", device=device)
    log.print("Filling in masks with each kind of attention", style="dim")
    was_busy = demo_measure.watch_cores()
    scores = {side: asdict(score) for side, score in demo_mra_measure.scores(twins, cloze).items()}

    blocks = (cloze.tokens.numel() // 32) ** 2
    return setting("mra", None if twins.tokenizer is None else name, device, dtype) | {
        "prompt": prompt,
        "tokens": cloze.tokens.numel(),
        "masked_tokens": cloze.hidden.numel(),
        "blocks": blocks,
        "exact_blocks": min(blocks, twins.mra.mra.encoder.layer[0].attention.self.num_block),
        "machine_busy": was_busy(),
        **scores,
    }


def show(results: dict[str, Any], console: Console) -> None:
    figures = (Column(title, justify="right") for title in ("Loss", "Right", "Encoder"))
    table = Table(Column("Attention", style="bold"), Column(f"{MASK} is", overflow="fold"), *figures)
    notes = [
        f"The prompt ends a text of {results['tokens']} tokens. Loss and Right are for {results['masked_tokens']} "
        f"more that were masked in it. Each MRA head computes {results['exact_blocks']} of its {results['blocks']} "
        "blocks exactly. Attention's share of the time grows with the length.",
        "Stock attention returns zeros without transformers' own kernel, which is for CUDA only and which the demo "
        "doesn't fetch.",
    ]
    for side, label in _LABELS.items():
        score = results[side]
        if score["error"] is None:
            fill = Text(plain(f"{score['fill']} ({score['probability']:.0%})"))
            table.add_row(
                label, fill, f"{score['loss']:.2f}", f"{score['accuracy']:.0%}", f"{score['seconds'] * 1e3:,.1f} ms"
            )
        else:
            table.add_row(label, "(fails)")
            notes.append(plain(f"{label} fails: {score['error']}"))
    if results["machine_busy"]:
        notes.append(BUSY)
    console.print("", facts(results), "", table, "", *notes, sep="\n")
