"""What to measure on a whole model, and how."""

import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...errors import KernelError

STOCK, OURS = "stock", "ours"


class _Sizes(NamedTuple):
    batch: int
    length: int
    new_tokens: int = 0


# Each job's sizes for a large device, and for a small one.
_SIZES = {
    "prefill": (_Sizes(1, 4096), _Sizes(1, 256)),
    "generate": (_Sizes(1, 8, 256), _Sizes(1, 8, 32)),
    "generate-lora": (_Sizes(1, 8, 256), _Sizes(1, 8, 32)),
    "sample": (_Sizes(16, 128, 256), _Sizes(4, 16, 32)),
    "lora": (_Sizes(1, 4096), _Sizes(1, 256)),
    "lora-attention": (_Sizes(1, 4096), _Sizes(1, 256)),
    "full": (_Sizes(2, 4096), _Sizes(1, 256)),
}
JOB_NAMES = list(_SIZES)
USUAL_JOBS = ["prefill", "generate", "lora", "full"]
_COUNT = "([1-9][0-9]{0,6})"
_SPELLING = re.compile(rf"([a-z-]+)(?:@{_COUNT}x{_COUNT})?(?:\+{_COUNT})?")


@dataclass(frozen=True)
class Job:
    """A size of 0 stands for the job's default."""

    name: str
    batch: int = 0
    length: int = 0
    new_tokens: int = 0

    @classmethod
    def parse(cls, text: str) -> "Job":
        match = _SPELLING.fullmatch(text.strip())
        if match is None or match[1] not in _SIZES:
            raise KernelError(
                f"expected a job among {', '.join(_SIZES)}, with any sizes as in generate@BATCHxLENGTH+NEW_TOKENS, "
                f"got {text!r}"
            )
        job = cls(match[1], *(int(size or 0) for size in match.groups()[1:]))
        if job.new_tokens and not job.generates:
            raise KernelError(f"{job.name} makes no new tokens; leave out +{job.new_tokens}")
        return job

    @property
    def generates(self) -> bool:
        return _SIZES[self.name][0].new_tokens > 0

    @property
    def trains(self) -> bool:
        return self.name in ("lora", "lora-attention", "full")

    def sized(self, size: str, context: int | None) -> "Job":
        """With its defaults filled in. They shrink to fit the model's context, and sizes that were asked for don't."""
        default = _SIZES[self.name][size == "small"]
        most = context or float("inf")
        new_tokens = self.new_tokens or int(min(default.new_tokens, most / 2))
        length = self.length or max(1, int(min(default.length, most - new_tokens)))
        if length + new_tokens > most:
            raise KernelError(
                f"expected at most the model's {context} tokens, got {length + new_tokens}; ask for fewer"
            )
        return Job(self.name, self.batch or default.batch, length, new_tokens)

    def making_at_most(self, new_tokens: int | None) -> "Job":
        return replace(self, new_tokens=min(self.new_tokens, new_tokens or self.new_tokens))


@dataclass(frozen=True)
class Source:
    """A Hub id, a folder or a config file. With `config`, which is what a config.json holds, the name is a label."""

    name: str
    config: dict[str, Any] | None = None


@dataclass(frozen=True)
class Options:
    device: str | None = None
    size: str | None = None
    dtype: str = "bfloat16"
    rounds: int = 3
    sides: tuple[str, ...] = (STOCK, OURS)
    stock_tokens: int | None = None  # The most that stock generates, to save time.
    check: bool = True  # whether to compare the sides' results
    profile: int = 0  # how many of the last side's costliest kernels and functions to list
