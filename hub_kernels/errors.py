"""What goes wrong, and how the user hears of it."""

import sys


class KernelError(RuntimeError):
    """A kernel cannot be found, built, verified or loaded. The message says why, and what to do."""


class FallbackWarning(RuntimeWarning):
    """Plain PyTorch runs where a native kernel was wanted."""


def announce(message: str) -> None:
    """Tell the user about a wait. Standard output stays free for the program's own results."""
    print(f"hub-kernels: {message}\n", end="", file=sys.stderr, flush=True)  # One write, so that lines stay whole.
