"""The generated README of a Hub repo."""

import hashlib
from collections.abc import Iterable

from ..formats.archs import show_archs
from ..formats.variants import Build
from ..formats.versions import show

CARD = "README.md"
_SEAL = b"\n<!-- `hub-kernels publish` renews this card until it is edited. "


def card(repo: str, name: str, major: int, builds: Iterable[Build]) -> bytes:
    rows = [
        f"| {show(build.version)} | `{build.variant}` | {show_archs(build.archs)} | {show(build.glibc or ())} |"
        for build in sorted(builds, key=lambda build: (build.version, str(build.variant), build.archs))
    ]
    lines = [
        *("---", "tags:", "- kernels", "- hub-kernels", "---", ""),
        *(f"# {name}", ""),
        "A PyTorch kernel. hub-kernels fetches the wheel that fits the machine, or else builds the source.",
        *("", "```python", "import hub_kernels", ""),
        f'kernel = hub_kernels.get_kernel("{repo}", version={major}, trust_remote_code=True)',
        *("```", ""),
        *("| Version | Variant | GPU archs | glibc |", "|---|---|---|---|", *rows, ""),
    ]
    return "\n".join(lines).encode()


def sealed(text: bytes) -> bytes:
    """With a hash at its end, by which an edit shows."""
    return text + _SEAL + hashlib.sha256(text).hexdigest()[:16].encode() + b" -->\n"


def may_replace(text: bytes | None) -> bool:
    return text is None or text == sealed(text.rpartition(_SEAL)[0])
