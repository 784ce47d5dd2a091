"""For adapters that hook the `forward` of transformers' classes: the choice that a module holds, and the hook."""

from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any, Self

from ._hooks import alive, wrap


@dataclass(frozen=True)
class Choice:
    """What `enable(model)` or `disable(model)` has set. It follows a module through copies, and is never saved."""

    ours: bool

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled model must load where this package is absent, so the choice comes back as None.
        return type(None), ()


def wrap_forward(kind: Any, hook: Callable[..., Any]) -> None:
    """Replace the `forward` of a class of modules by `hook(original, ...)`, also in those that exist."""
    stock = kind.forward
    wrap(kind, "forward", hook)
    # With a device map, accelerate has put each module's bound method aside, and calls that.
    for module in alive(kind):
        if getattr(vars(module).get("_old_forward"), "__func__", None) is stock:
            vars(module)["_old_forward"] = MethodType(kind.forward, module)
