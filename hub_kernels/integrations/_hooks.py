"""What adapters need to reach into transformers: its live objects, and hooks on its functions."""

import gc
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

_T = TypeVar("_T")


def alive(kind: type[_T]) -> list[_T]:
    """transformers keeps no list of its models. `isinstance` is avoided because it would wake lazy proxies."""
    return [thing for thing in gc.get_objects() if kind in type(thing).__mro__]


def wrap(owner: object, name: str, hook: Callable[..., Any]) -> None:
    """Replace a function of a class or a module by `hook(original, ...)`."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, wrapper)
