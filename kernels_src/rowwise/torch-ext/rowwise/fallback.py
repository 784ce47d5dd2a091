"""Reports the calls that a native build hands to the reference."""

import warnings
from collections.abc import Callable


def _warn(op: str, reason: str) -> None:
    warnings.warn(f"{op} runs in plain PyTorch: {reason}", stacklevel=4)


_handlers: list[Callable[[str, str], None]] = [_warn]


def set_fallback_handler(handler: Callable[[str, str], None]) -> None:
    """Call `handler(op, reason)` for each such call, instead of warning. It may raise to forbid the call."""
    _handlers[0] = handler


def report_fallback(op: str, reason: str) -> bool:
    _handlers[0](op, reason)
    return True


# What `torch.compiler.assume_constant_result` does, without its slow import of Dynamo: the report is made while
# tracing and stays out of the graph.
report_fallback._dynamo_marked_constant = True  # type: ignore[attr-defined]
