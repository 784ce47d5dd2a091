"""Writes the tables of docs/families.md from `hub_kernels.report`. Run it with `make families`.

Each causal family of the installed transformers is built tiny, as the tests build it. It takes a training step and
generates on the CPU, so that the report also knows of calls that went to stock code.
"""

import importlib
import sys
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers

import hub_kernels
from hub_kernels.integrations.reporting import NO_KERNEL

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs/families.md"
MARK = "<!-- `make families` writes the rest. -->\n"
_TORCHS_OWN = ("Linear", "LayerNorm")  # These are switched by size or on request, whatever the family.
_NEW_TOKENS = 20  # enough for steps to be replayed


def rows_of(model: Any) -> list[Any]:
    hub_kernels.enable(model)
    ids = torch.randint(2, 40, (2, 64), generator=torch.Generator().manual_seed(0))
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    options = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS, "do_sample": False}
    uses_cache = model.config.model_type != "blt"  # Stock code can't make its cache.
    model.eval().generate(ids[:, :8], attention_mask=torch.ones_like(ids[:, :8]), use_cache=uses_cache, **options)
    return [row for row in hub_kernels.report(model) if row.reason != NO_KERNEL and row.layer not in _TORCHS_OWN]


def code(names: Any) -> str:
    return ", ".join(f"`{name}`" for name in sorted(set(names)))


def main() -> None:
    sys.path.insert(0, str(ROOT))
    causal = importlib.import_module("tests.integrations.causal")
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    by_kernels, eager, stock = defaultdict(list), defaultdict(list), []
    for family in causal.FAMILIES:
        rows = rows_of(causal.tiny_causal(family))
        layers = [row for row in rows if not row.layer.endswith(".generate")]
        by_kernels[code(row.kernel for row in layers if row.kernel) or "None"].append(family)
        for row in rows:
            if row not in layers and row.reason:
                eager[row.reason.removeprefix("some calls: ")].append(family)
        if kept := code(row.layer for row in layers if row.kernel is None):
            stock.append(f"| `{family}` | {kept} |")

    count, version = len(causal.FAMILIES), transformers.__version__
    lines = ["", "## Kernels", "", f"These are the {count} causal families of transformers {version}.", ""]
    lines += ["| Kernels that run its layers | Families |", "|---|---|"]
    lines += [f"| {kernels} | {code(families)} |" for kernels, families in sorted(by_kernels.items())]
    lines += [
        "",
        "## Generation",
        "",
        "The steps of `generate` are [replayed](generation.md) for every family but these.",
        "",
    ]
    lines += ["| Why the steps run eagerly | Families |", "|---|---|"]
    lines += [f"| {why[0].upper()}{why[1:]} | {code(families)} |" for why, families in sorted(eager.items())]
    lines += [
        "",
        "## Layers that keep their stock code",
        "",
        "These are of a kind that has a kernel, but don't fit it.",
        "",
    ]
    lines += ["| Family | Layers |", "|---|---|", *stock]
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
