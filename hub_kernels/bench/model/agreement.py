"""How well two sides' results agree, beside how much rounding alone changes them.

A deep model magnifies rounding, and a router turns it into other experts, so no fixed tolerance fits every model. The
yardstick is stock itself, run again with its embeddings changed in their last bit.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from .results import Agreement
from .work import Results

_TIMES_THE_NOISE = 4
_ALWAYS_ALLOWED = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 1e-2}


def rounded_otherwise(model: Any, seed: int) -> AbstractContextManager[Any]:
    generator = torch.Generator(model.device).manual_seed(seed)

    def nudge(_module: object, _inputs: object, out: Tensor) -> Tensor:
        noise = torch.randn(out.shape, generator=generator, device=out.device)
        return (out * (1 + noise * torch.finfo(out.dtype).eps / 2)).to(out.dtype)

    return model.get_input_embeddings().register_forward_hook(nudge)


def worst_agreement(
    stock: Results, nudged: list[Results], ours: Results, dtype: torch.dtype
) -> tuple[Agreement, str | None]:
    """The result that comes nearest to what is allowed, and an error if it is past that."""

    def allowed(match: Agreement) -> float:
        return max(_TIMES_THE_NOISE * match.noise, _ALWAYS_ALLOWED[dtype])

    matches = []
    for name, rows in stock.items():
        for side, results in (*(("stock's", one) for one in (stock, *nudged)), ("our", ours)):
            if not all(row.isfinite().all() for row in results[name]):
                raise FloatingPointError(f"expected finite numbers in {side} {name}, got a NaN or an infinity")
        noise = max(_difference(one[name], rows) for one in nudged)
        matches.append(Agreement(name, _difference(ours[name], rows), noise))
    worst = max(matches, key=lambda match: match.difference / allowed(match))
    if worst.difference <= allowed(worst):
        return worst, None
    return worst, f"expected the {worst.of} to differ by at most {allowed(worst):.2g}, got {worst.difference:.2g}"


def _difference(got: list[Tensor], expected: list[Tensor]) -> float:
    """A difference's norm over stock's. It is the rows' median, since a few tokens may go to other experts."""
    norms = [((a.double() - b.double()).norm(), b.double().norm()) for a, b in zip(got, expected, strict=True)]
    return float(torch.stack([difference / size.clamp(min=1e-30) for difference, size in norms]).median())
