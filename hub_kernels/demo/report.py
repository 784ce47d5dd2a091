"""What every demo reports: the model, the machine, and where the kernel came from."""

import re
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from rich.table import Column, Table
from rich.text import Text

if TYPE_CHECKING:
    import torch

_ORIGINS = {
    "installed": "from an installed wheel",
    "cache": "built or fetched earlier",
    "download": "fetched just now",
    "jit": "compiled just now",
    "reference": "plain PyTorch, no native code: `hub-kernels doctor` says why",
}


def setting(kernel_name: str, model: str | None, device: "torch.device", dtype: "torch.dtype") -> dict[str, Any]:
    """The first entries of a demo's results. A model without a name has random weights."""
    import torch
    import transformers

    from ..bench.setting import build_in_use, hardware_name

    kernel = build_in_use(kernel_name, device)
    return {
        "model": model,
        "random_weights": model is None,
        "device": str(device),
        "hardware": hardware_name(device),
        "dtype": str(dtype).removeprefix("torch."),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "kernel": asdict(kernel) | {"path": str(kernel.path)},
    }


def facts(results: dict[str, Any]) -> Table:
    kernel = results["kernel"]
    origin = f"{kernel['origin']} ({_ORIGINS[kernel['origin']]})"
    origin += "".join(f"\nbut {op} ran in plain PyTorch: {reason}" for op, reason in kernel["fallbacks"])
    grid = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for label, value in (
        ("Model", results["model"] or "random weights, so the output is token ids, not text"),
        ("Device", f"{results['hardware']}, {results['dtype']}"),
        ("Kernel", f"{kernel['name']} {kernel['version']}, {kernel['variant']}"),
        ("Origin", origin),
        ("Prompt", results["prompt"]),
    ):
        grid.add_row(label, Text(plain(value)))
    return grid


def plain(text: str) -> str:
    """Text from a user or a model, with the characters that a terminal would obey spelled out."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)
