"""Argument checks that the layers share."""

from torch import Tensor


def check_sizes(*, least: int = 1, **sizes: object) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or isinstance(size, bool) or size < least:
            raise ValueError(f"expected {name} as an integer of at least {least}, got {size!r}")


def check_signal(name: str, signal: Tensor, leading: tuple[str, ...], width: int) -> None:
    """`leading` names the axes before the last."""
    if not isinstance(signal, Tensor):
        raise TypeError(f"expected {name} as a tensor, got {type(signal).__name__}")
    if not signal.is_floating_point():
        raise TypeError(f"expected {name} in a floating-point dtype, got {signal.dtype}; cast it")
    if signal.dim() != len(leading) + 1 or signal.shape[-1] != width:
        raise ValueError(f"expected {name} of shape [{', '.join(leading)}, {width}], got {list(signal.shape)}")
